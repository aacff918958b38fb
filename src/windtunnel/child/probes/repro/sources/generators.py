"""The random number generators of Python and NumPy."""

import os
import posix
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from ....imports import when_imported
from ....patches import Function, replace, wrap
from ..callers import caller
from ..probe import Probe

_NOT_DRAWS = {"seed", "getstate", "setstate", "get_state", "set_state"}


def watch(probe: Probe) -> None:
    when_imported("random", partial(_watch_python, probe))
    when_imported("numpy.random", partial(_watch_numpy, probe))


class _Global:
    """A library's global generator, which is a source from the start of the process until it is seeded."""

    def __init__(self, probe: Probe, what: str, generator: Any, make: Callable[[int], Any]) -> None:
        self._probe, self._what, self._generator = probe, what, generator
        self._spare = make(probe.settings["luck"])
        self.restart()

    def restart(self) -> None:
        self._is_seeded = False
        if (seed := self._probe.global_seed(self._what)) is not None:
            self._generator.seed(seed)

    def seed(self, original: Function, *args: Any, **options: Any) -> Any:
        # Without a seed this asks for entropy, which is a source of its own.
        self._is_seeded = True
        return original(*args, **options)

    def draw(self, name: str, original: Function, /, *args: Any, **options: Any) -> Any:
        if not self._is_seeded and self._probe.meet(self._what, *caller()) == "spared":
            original(*_copies(args), **options)  # So that the other lines still get the numbers they got before.
            original = getattr(self._spare, name)
        return original(*args, **options)

    def lend(self) -> Any:
        """The generator, for a library that will draw from it directly."""
        spared = not self._is_seeded and self._probe.meet(self._what, *caller()) == "spared"
        return self._spare if spared else self._generator

    def patch(self, module: ModuleType) -> None:
        for name, function in list(vars(module).items()):
            if getattr(function, "__self__", None) is self._generator and name not in _NOT_DRAWS:
                wrap(module, name, partial(self.draw, function.__name__))
        wrap(module, "seed", self.seed)


def _copies(arguments: tuple[Any, ...]) -> list[Any]:
    """`shuffle` changes what it is given."""
    return [value.copy() if hasattr(value, "copy") else value for value in arguments]


def _watch_python(probe: Probe, random: ModuleType) -> None:
    shared = _Global(probe, "python-global", random._inst, random.Random)
    os.register_at_fork(after_in_child=shared.restart)  # Python reseeds it from entropy in a forked child.
    shared.patch(random)

    def seed(original: Function, a: Any = None, version: int = 2) -> Any:
        if a is None and not _is_for_temporary_names():
            a = probe.seed_for("python-generator", caller(), 128)
        return original(a, version)

    wrap(random, "seed", seed)
    wrap(random.Random, "seed", lambda method, self, *args, **options: seed(partial(method, self), *args, **options))


def _is_for_temporary_names() -> bool:
    frame: Any = sys._getframe()
    for _ in range(7):
        if (frame := frame.f_back) is None:
            break
        if frame.f_code.co_filename.endswith("/tempfile.py"):
            return True
    return False


def _watch_numpy(probe: Probe, random: ModuleType) -> None:
    generator = random.mtrand._rand
    shared = _Global(probe, "numpy-global", generator, random.RandomState)
    shared.patch(random)

    def randbits(bits: int) -> int:
        seed = probe.seed_for("numpy-generator", caller(), bits)
        return int.from_bytes(posix.urandom(bits // 8), "little") if seed is None else seed

    # Every generator that is made or reseeded without a seed gets its entropy here.
    replace(random, "bit_generator.randbits", randbits)
    when_imported("sklearn.utils.validation", partial(_watch_scikit_learn, shared, generator))


def _watch_scikit_learn(shared: _Global, generator: Any, validation: ModuleType) -> None:
    """With `random_state=None` it draws from NumPy's global generator, past the functions that we watch."""

    def check_random_state(original: Function, seed: Any) -> Any:
        state = original(seed)
        return shared.lend() if state is generator else state

    wrap(validation, "check_random_state", check_random_state)
