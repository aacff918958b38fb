"""A test that takes `gpu` runs in a forked process, since the virtual GPU takes torch over for good."""

import os
import traceback

import pytest
import torch
import torch._dynamo  # Optimizers and meta kernels import it. Here it is paid for once, and not in each fork.

from windtunnel.child.gpu.gpu import VirtualGpu
from windtunnel.child.gpu.install import install
from windtunnel.child.steps import hooks
from windtunnel.child.steps.finder import StepFinder
from windtunnel.core.trace.entries import Launch
from windtunnel.core.trace.file import TraceWriter


class GaveUp(BaseException):
    pass


class Recorder(TraceWriter):
    def __init__(self):
        super().__init__(None)
        self.entries = []
        self.add = self.entries.append

    def all(self, kind):
        return [entry for entry in self.entries if type(entry) is kind]

    def kernels(self, containing=""):
        return [entry.kernel for entry in self.all(Launch) if containing in entry.kernel.name]

    def names(self):
        return [kernel.name for kernel in self.kernels()]


def give_up(reason):
    raise GaveUp(reason)


def plug_in(capability=(8, 0), capacity_bytes=16 << 30, cudnn=None):
    card = {"name": "Test card", "compute_capability": capability, "sm_count": 108, "capacity_bytes": capacity_bytes}
    gpu = VirtualGpu({"card": card, "limit_bytes": capacity_bytes}, Recorder(), give_up)
    gpu.card._facts.update({"cudnn_version": cudnn} if cudnn else {})
    gpu.GaveUp = GaveUp
    install(gpu)
    hooks.install(StepFinder(gpu, "all", give_up))
    return gpu


@pytest.fixture
def gpu():
    """Replaced by the virtual GPU, in the forked process."""


def pytest_pyfunc_call(pyfuncitem):
    names = pyfuncitem._fixtureinfo.argnames
    if "gpu" not in names:
        return None
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            torch.set_num_threads(1)
            card = pyfuncitem.get_closest_marker("card")
            device = plug_in(*card.args, **card.kwargs) if card else plug_in()
            pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in names} | {"gpu": device})
        except BaseException:
            os.write(writer, traceback.format_exc().encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        failure = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if failure or status:
        pytest.fail(failure or f"The process died with status {status}", pytrace=False)
    return True
