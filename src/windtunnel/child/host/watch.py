"""Puts the watch on the host together."""

from ...core.trace.host import TrainingState
from .. import events
from ..steps.finder import StepFinder
from . import loaders, saves
from .meter import HostMeter


class HostWatch:
    def __init__(self, finder: StepFinder) -> None:
        self._finder = finder
        self._meter = HostMeter()
        self._state = TrainingState(0, 0, 0)
        self._updates = 0
        loaders.install(self._meter)
        saves.install(finder.gpu.trace)
        events.update.after(self._look)

    def finish(self) -> None:
        self._meter.begin_running()
        for peak in self._meter.peaks:
            self._finder.gpu.trace.add(peak)
        self._finder.gpu.trace.add(self._state)

    def _look(self, *_: object) -> None:
        """By the end the script may have dropped its model."""
        self._meter.begin_running()
        self._updates += 1
        if self._updates.bit_count() == 1:
            state = saves.weigh_state(self._finder.modules.alive(), list(self._finder.optimizers))
            self._state = max(self._state, state, key=sum)
