"""What a step's time takes for granted."""

from collections.abc import Iterator

from windtunnel.core.results.time import Time

_HOST_MATTERS_FROM = 0.1


def time_assumptions(time: Time) -> Iterator[str]:
    if not time.step_seconds or not time.parts:
        return
    if time.basis == "specification":
        precision = f" in {time.mfu_precision}" if time.mfu_precision else ""
        yield f"No kernels were measured on this card{precision}, so time comes from its data sheet, in a wider range."
    if time.parts.host_seconds > _HOST_MATTERS_FROM * time.step_seconds:
        yield "The host takes 10 to 130 µs an operator, as a recent server does, and no time for other Python."
    if time.links:
        yield f"All ranks keep pace, and are joined by {' and '.join(time.links)} (see --interconnect)."
