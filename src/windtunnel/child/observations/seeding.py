"""Random generators that the script draws from and has not seeded."""

from functools import partial
from types import ModuleType
from typing import Any

from ...core.trace.notes import GeneratorName, Unseeded, Usage
from ...core.trace.shared import Frame
from ..imports import when_imported
from ..patches import Function, restore, wrap
from .observer import Observer, is_called_by_user, stack_here

_SEEDERS = ("seed", "setstate", "set_state")


def watch_python_and_numpy(observer: Observer) -> None:
    when_imported("random", lambda module: _Global(observer, module, "random").watch(module._inst))
    when_imported("numpy.random", partial(_watch_numpy, observer))
    when_imported("os", lambda module: wrap(module, "putenv", partial(_put_variable, observer)))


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
    observer.at_end.append(judge)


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
