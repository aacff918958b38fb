"""The observer, and what it watches from before torch is imported: random generators."""

import os
import sys
import traceback
from functools import partial
from types import ModuleType
from typing import Any

from ...core.trace.file import TraceWriter
from ...core.trace.notes import GeneratorName, Note, Unseeded, Usage
from ...core.trace.shared import Frame
from ..events import Signal
from ..frames import is_ours, is_users, link_frames
from ..imports import when_imported
from ..patches import Function, restore, wrap


class Observer:
    def __init__(self, trace: TraceWriter) -> None:
        self.trace = trace
        self._seen: set[tuple[object, ...]] = set()
        self.ending: Signal[[]] = Signal()

    def note(self, note: Note) -> None:
        """Add a note to the trace once for each stack, which is the present one unless the note has its own."""
        stack = note.stack or stack_here()
        key = type(note), *note[:-1], *((frame.file, frame.line) for frame in (stack.outwards() if stack else ()))
        if key not in self._seen:
            self._seen.add(key)
            self.trace.add(note._replace(stack=stack))


def stack_here() -> Frame | None:
    """Unlike the tracker's, it can be had before torch is imported."""
    return link_frames([(frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe())][::-1])


def is_called_by_user() -> bool:
    """Whether the nearest caller that is not ours is the user's own code."""
    frames = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    return is_users(next((file for file in frames if not is_ours(file)), "<none>"))


# Random generators that the script draws from and has not seeded.

_SEEDERS = ("seed", "setstate", "set_state")


def watch_python_and_numpy(observer: Observer) -> None:
    when_imported("random", lambda module: _Global(observer, module, "random").watch(module._inst))
    when_imported("numpy.random", partial(_watch_numpy, observer))
    wrap(os, "putenv", partial(_put_variable, observer))


def watch_torch(observer: Observer, torch: ModuleType) -> None:
    """Judged at the end: weights that are drawn before the seed is set are often replaced by loaded ones."""
    host, device = torch.default_generator, torch.cuda.default_generators[0]
    host_seed, device_seed, host_state = host.initial_seed(), device.initial_seed(), host.get_state().tolist()
    first_weights: list[Frame | None] = []

    def on_parameter(*_: object) -> None:
        if not first_weights:
            first_weights.append(stack_here())

    def judge() -> None:
        if host.initial_seed() == host_seed and first_weights and host.get_state().tolist() != host_state:
            observer.note(Unseeded("torch", first_weights[0]))
        if device.initial_seed() == device_seed:
            observer.note(Unseeded("device"))

    torch.nn.modules.module.register_module_parameter_registration_hook(on_parameter)
    observer.ending.subscribe(judge)


class _Global:
    """A library's global generator. Only the user's own draws count: libraries draw for names and retries too."""

    def __init__(self, observer: Observer, module: ModuleType, name: GeneratorName) -> None:
        self._observer, self._module, self._name = observer, module, name
        self._watched: list[str] = []

    def watch(self, generator: object) -> None:
        for name, function in list(vars(self._module).items()):
            if name in _SEEDERS or (getattr(function, "__self__", None) is generator and not name.startswith("get")):
                self._watched.append(name)
                wrap(self._module, name, self._seed if name in _SEEDERS else self._draw)

    def _seed(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if any(value is not None for value in (*args, *kwargs.values())):
            self._stop_watching()
        return original(*args, **kwargs)

    def _draw(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if self._watched and is_called_by_user():
            self._observer.note(Unseeded(self._name))
            self._stop_watching()
        return original(*args, **kwargs)

    def _stop_watching(self) -> None:
        """So that later draws cost nothing, and torch.compile finds the functions that it knows."""
        while self._watched:
            restore(self._module, self._watched.pop())


def _watch_numpy(observer: Observer, module: ModuleType) -> None:
    def make(original: Function, seed: Any = None) -> Any:
        if seed is None and is_called_by_user():
            observer.note(Unseeded("default_rng"))
        return original(seed)

    _Global(observer, module, "numpy.random").watch(module.mtrand._rand)
    wrap(module, "default_rng", make)


def _put_variable(observer: Observer, original: Function, name: Any, value: Any) -> None:
    if name == b"PYTHONHASHSEED":
        stack = stack_here()
        if stack and stack.caller and stack.caller.is_users:  # By way of `os.environ`.
            observer.note(Usage("hash-seed"))
    original(name, value)
