"""What failures cost, when they come at random and each loses the work since the last checkpoint.

The model is Daly's, "A higher order estimate of the optimum checkpoint interval for restart dumps" (2006). It allows
for failures during a save or a restart.
"""

from math import exp, expm1, inf

from windtunnel.analysis.cost.search import largest

# A stretch that would take a thousand tries is as good as endless.
_LARGEST_EXPONENT = 7


def count_saves(work_seconds: float, interval_seconds: float) -> float:
    """Between stretches of work. It is not rounded, so that more work never takes less time."""
    return max(work_seconds / interval_seconds - 1, 0.0)


def expected_seconds(work: float, interval: float, save: float, restart: float, mean_between_failures: float) -> float:
    """Until the work is done, saves and restarts included. All arguments are in seconds."""

    def to_get_through(stretch: float) -> float:
        if (stretch + restart) / mean_between_failures > _LARGEST_EXPONENT:
            return inf
        return mean_between_failures * exp(restart / mean_between_failures) * expm1(stretch / mean_between_failures)

    saves = count_saves(work, interval)
    return to_get_through(min(work, interval)) + (saves * to_get_through(interval + save) if saves else 0.0)


def best_interval_seconds(save_seconds: float, mean_between_failures: float) -> float:
    """Where the time for each second of work is least. For quick saves it is Young's sqrt(2 x save x mean)."""
    save = min(save_seconds / mean_between_failures, _LARGEST_EXPONENT)
    share = largest(lambda share: share < -expm1(-share - save), 1e-15, 1.0)
    return (share or 1e-15) * mean_between_failures
