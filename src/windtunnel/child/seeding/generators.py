"""The global generators of Python, NumPy and torch: seeding them, and seeing where the script seeds them itself."""

import functools
import operator
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from ..frames import is_users
from ..imports import when_imported
from ..patches import replace
from .notes import Notes

# By library: the function that seeds all of it comes first. The same function may stand in more than one module.
_SEEDERS = {
    "random": ["random.seed"],
    "numpy.random": ["numpy.random.seed"],
    "torch": [
        "torch.manual_seed",
        "torch.random.manual_seed",
        "torch.cuda.manual_seed",
        "torch.cuda.manual_seed_all",
    ],
}
# Odd, so no two runs give one of the script's seeds the same value; large, so `42 + rank` never meets another run's.
_STRIDE = 0x9E3779B1
_SEED_RANGE = 1 << 32  # NumPy takes no more.


class _Depth(threading.local):
    inside = False
    """`torch.manual_seed` calls the other seeders, and those calls are not the script's."""


class Generators:
    def __init__(self, notes: Notes, *, shift: int) -> None:
        self._notes = notes
        self._shift = shift
        self._depth = _Depth()
        self._pid = os.getpid()

    def watch(self) -> None:
        for library in _SEEDERS:
            when_imported(library, functools.partial(self._wrap_all, library))

    def seed(self, seed: int) -> None:
        """Seed each library now if it is imported, else once it is."""
        for library, (seeder, *_) in _SEEDERS.items():
            when_imported(library, functools.partial(self._seed_one, seeder, seed, os.getpid()))

    def _seed_one(self, seeder: str, seed: int, pid: int, module: ModuleType) -> None:
        # Forked workers that each import the library themselves must not all get their parent's seed.
        if os.getpid() == pid and (function := getattr(module, seeder.rpartition(".")[2], None)):
            self._call(function, seed)

    def _call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._depth.inside = True
        try:
            return function(*args, **kwargs)
        finally:
            self._depth.inside = False

    def _wrap_all(self, library: str, _: ModuleType) -> None:
        # Two names of one function must stay one: torch.compile tests them for identity.
        wrappers: dict[object, object] = {}
        for path in _SEEDERS[library]:
            module, _dot, name = path.rpartition(".")
            if original := getattr(sys.modules.get(module), name, None):
                replace(sys.modules[module], name, wrappers.setdefault(original, self._wrap(path, original)))

    def _wrap(self, path: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def seeder(*args: Any, **kwargs: Any) -> Any:
            if self._depth.inside:
                return original(*args, **kwargs)
            keyword = next((key for key in ("seed", "a") if key in kwargs), "")
            given = args[0] if args else kwargs.get(keyword)
            if self._note(path, given) and self._shift and (shifted := self._shifted(given)) is not None:
                args, kwargs = ((shifted, *args[1:]), kwargs) if args else ((), {**kwargs, keyword: shifted})
            return self._call(original, *args, **kwargs)

        # So that it pickles, as `worker_init_fn=np.random.seed` needs.
        seeder.__module__, _, seeder.__qualname__ = path.rpartition(".")
        return seeder

    def _shifted(self, given: Any) -> int | None:
        try:
            return (operator.index(given) + self._shift * _STRIDE) % _SEED_RANGE
        except TypeError:
            return None

    def _note(self, path: str, given: object) -> bool:
        """Note the call, and say whether it gave a seed at all."""
        if given is None:
            return False
        frame: FrameType | None = sys._getframe()
        while frame and not is_users(frame.f_code.co_filename):
            frame = frame.f_back
        # A DataLoader seeds its workers itself: a forked one has the script's stack under it, a spawned one has none.
        if frame and os.getpid() == self._pid:
            file, line = frame.f_code.co_filename, frame.f_lineno
            if self._notes.is_new("seed", (path, file, line, value := str(given)[:40])):
                self._notes.add("seed", path, value=value, file=file, line=line)
        return True
