"""The task of `windtunnel run`: runs the script on the virtual GPU, and records how that ends."""

import contextlib
import os
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from ..core.trace.entries import End, EndReason
from ..core.trace.file import FILE_NAME, OTHER_PROCESS_FILE_NAME, TraceWriter
from ..core.trace.notes import MissingPatch
from ..core.trace.shared import Frame
from .ending import Survived, behind_exit, describe, follow, print_traceback, stack_of, stems_from_full_card
from .frames import is_ours
from .imports import missing_targets, when_imported
from .observations.observer import Observer
from .observations.seeding import watch_python_and_numpy
from .patches import MissingTargetError, registry, wrap
from .script import leave

if TYPE_CHECKING:
    from .host.watch import HostWatch
    from .steps.finder import StepFinder

# We refuse as CUDA does with the other kinds. These, raised in our code, are slips.
_SLIPS = (AttributeError, KeyError, NameError, ZeroDivisionError, AssertionError)
_MULTIRUN = (
    "A Hydra multirun is many jobs, and a rehearsal would stop within the first. "
    "Rehearse the largest of them alone, without --multirun, or all of them with --steps all."
)


def main(settings: dict[str, Any], folder: Path, run_script: Callable[[], None]) -> None:
    rehearsal = Rehearsal(settings, folder, TraceWriter(folder / FILE_NAME))
    watch_python_and_numpy(rehearsal.observer)
    # Only once the script imports torch, since it may first set the variables that torch reads.
    when_imported("torch", lambda _: rehearsal.plug_in())
    os.register_at_fork(after_in_child=rehearsal.become_other_process)
    if settings["steps"] != "all":
        when_imported("hydra._internal.hydra", lambda module: wrap(module, "Hydra.multirun", rehearsal.refuse_multirun))
    follow(run_script, rehearsal)


def worker(settings: dict[str, Any], folder: Path) -> None:
    """A spawned process imports the script again, and must find the same GPU."""
    rehearsal = Rehearsal(settings, folder, TraceWriter(None))
    rehearsal.become_other_process()
    when_imported("torch", lambda _: rehearsal.plug_in())


class Rehearsal:
    def __init__(self, settings: dict[str, Any], folder: Path, trace: TraceWriter) -> None:
        self._settings = settings
        self._folder = folder
        self._trace = trace
        self._finder: StepFinder | None = None
        self._host: HostWatch | None = None
        self._is_main = True
        self.observer = Observer(trace)
        registry.end_run = lambda error: self.end("our-fault", str(error))

    def plug_in(self) -> None:
        try:
            from . import adapters, length
            from .changes.install import apply_changes
            from .compiler.install import install as install_compiler
            from .distributed.install import install as install_rank
            from .gpu.gpu import VirtualGpu
            from .gpu.install import install
            from .host.watch import HostWatch
            from .observations import usage
            from .steps import hooks
            from .steps.finder import StepFinder

            gpu = VirtualGpu(self._settings, self._trace, self.give_up)
            install(gpu)
            adapters.install(gpu)
            install_rank(gpu)
            self._finder = StepFinder(gpu, self._settings["steps"], self.end)
            hooks.install(self._finder)
            install_compiler(self._finder, self._settings.get("compile_failure"))
            adapters.help_to_skip_ahead(self._finder.skipper)
            length.install(self._trace)
            self._host = HostWatch(self._finder)
            usage.watch(self.observer, self._finder)
            apply_changes(gpu, self._settings.get("changes", ()))
        except MissingTargetError:
            raise
        except Exception as error:
            _print_if_debugging(error)
            self.end("unsupported-torch", describe(error))
        if not self._is_main:
            self.become_other_process()

    def become_other_process(self) -> None:
        self._is_main = False
        if self._finder:
            self._finder.gpu.memory.before_use = self._refuse_other_process

    def give_up(self, reason: str) -> NoReturn:
        self.end("unrehearsable", reason)

    def refuse_multirun(self, *_: object, **__: object) -> NoReturn:
        self.give_up(_MULTIRUN)

    def has_begun(self) -> bool:
        return self._finder is not None and self._finder.gpu.memory.last_id > 0

    def succeed(self, survived: Survived | None) -> NoReturn:
        self.end("script-ended", *(survived or ()))

    def fail(self, error: BaseException) -> NoReturn:
        cause = behind_exit(error)
        stack = stack_of(error)
        frames = [frame for frame, _ in traceback.walk_tb(cause.__traceback__)]
        if isinstance(cause, _SLIPS) and frames and is_ours(frames[-1].f_code.co_filename):
            _print_if_debugging(cause)
            self.end("our-fault", describe(cause), stack)
        if stems_from_full_card(error):
            self.end("out-of-memory", "", stack)
        print_traceback(error)
        self.end("failed", describe(error), stack)

    def end(self, reason: EndReason, message: str = "", stack: Frame | None = None) -> NoReturn:
        peaks = 0, 0
        if finder := self._finder:
            self.observer.finish()
            finder.tag()
            finder.note_idle_optimizers()
            finder.skipper.note_expected()
            memory = finder.gpu.memory
            memory.update_peaks()
            peaks = memory.peak_allocated_bytes, memory.peak_reserved_bytes
            stack = stack or finder.gpu.tracker.stack()
        if self._host:
            self._host.finish()
        for target in missing_targets():
            self._trace.add(MissingPatch(target))
        with contextlib.suppress(OSError):  # The parent finds the disk full, and says so.
            self._trace.add(End(reason, message, stack, *peaks))
            self._trace.flush()
        leave()

    def _refuse_other_process(self) -> NoReturn:
        stack = self._finder and self._finder.gpu.tracker.stack()
        place = f"{stack.users().line}:{stack.users().file}" if stack else ""
        (self._folder / OTHER_PROCESS_FILE_NAME).write_bytes(os.fsencode(place))
        raise RuntimeError("A rehearsal cannot follow the GPU into a second process")


def _print_if_debugging(error: BaseException) -> None:
    if os.environ.get("WINDTUNNEL_DEBUG"):
        traceback.print_exception(error)
