"""What the user asked `repro` for."""

from dataclasses import dataclass
from pathlib import Path

from windtunnel.core.errors import InputError
from windtunnel.runtime import Job, Limits, SandboxPolicy

AUTO_STEPS = 2000
AUTO_SECONDS = 60
_MOST_RUNS = 100


@dataclass(frozen=True)
class Horizon:
    """How far a run goes. Seconds count from the end of the first step."""

    steps: int | None = AUTO_STEPS
    seconds: float | None = AUTO_SECONDS


@dataclass(frozen=True, kw_only=True)
class Request:
    job: Job
    python: Path | None = None
    runs: int = 2
    horizon: Horizon = Horizon()
    deterministic: bool = False
    save: Path | None = None
    against: Path | None = None
    versus: tuple[str, ...] | None = None
    tolerance: float | None = None
    study: Path | None = None
    limits: Limits = Limits()  # noqa: RUF009
    sandbox: SandboxPolicy = SandboxPolicy()  # noqa: RUF009

    def __post_init__(self) -> None:
        if not 2 <= self.runs <= _MOST_RUNS:
            raise InputError(f"--runs takes 2 to {_MOST_RUNS}, since a run needs another to be compared with.")
        if sum(option is not None for option in (self.save, self.against, self.versus)) > 1:
            raise InputError("Give only one of --save, --against and --versus.")
        if self.tolerance is not None and self.against is None and self.versus is None:
            raise InputError("--tolerance needs --against or --versus. Reruns are compared to the bit.")
        if self.tolerance is not None and not 0 <= self.tolerance < 1:
            raise InputError("--tolerance is a relative difference from 0 to below 1, such as 1e-4.")


def parse_horizon(steps: str) -> Horizon:
    word = steps.strip().lower()
    if word in ("auto", "all"):
        return Horizon() if word == "auto" else Horizon(None, None)
    if not (word.isdecimal() and len(word) < 12 and int(word) > 0):
        raise InputError(f"--steps takes auto, all or a whole number from 1 up, not {steps[:40]!r}.")
    return Horizon(int(word), None)
