"""The range around a prediction. docs/time.md gives the errors that each factor comes from."""

from windtunnel.analysis.timing.timeline import Scale, mean_step_seconds
from windtunnel.analysis.timing.work import Work
from windtunnel.core.hardware.links import Link

_KERNELS = {True: (0.9, 1.13), False: (0.75, 1.3)}
"""By whether the card was measured."""
_HOST = 0.6, 1.8
_COPIES = 0.7, 1.6
_UNKNOWN_KERNELS = 1, 20
_NVLINK, _OTHER_LINKS = (0.8, 1.4), (0.6, 3.0)


def step_range(steps: list[list[Work]], links: list[Link], *, is_measured: bool) -> tuple[float, float]:
    """The step is played with all at its fastest and at its slowest, so only what bounds it widens the range."""
    communication = _NVLINK if all(link.name == "nvlink" for link in links) else _OTHER_LINKS
    fast, slow = map(Scale, _KERNELS[is_measured], _UNKNOWN_KERNELS, _HOST, communication, _COPIES)
    return mean_step_seconds(steps, fast), mean_step_seconds(steps, slow)
