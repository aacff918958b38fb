"""What accumulating gradients would do to a rehearsed step."""

from windtunnel.analysis.timing import predict_step_seconds
from windtunnel.core.results.run import Time
from windtunnel.core.trace.entries import Alloc, Free, Launch, StepEnds, Tag
from windtunnel.core.trace.trace import Trace
from windtunnel.rehearsal.compare.stage import Played
from windtunnel.rehearsal.length import micro_batches_per_step


def unseen_gradient_bytes(played: Played) -> int:
    """The gradients that did not exist yet at the rehearsed peak. From the second micro-batch on, they all do."""
    seen = played.rehearsed.seen
    if micro_batches_per_step(seen) > 1:
        return 0
    gradients = {tag.id for tag in seen.all(Tag) if tag.role == "gradients"}
    live: dict[int, int] = {}
    most = 0
    for entry in seen.trace:
        if type(entry) is Alloc and entry.id in gradients:
            live[entry.id] = entry.size_bytes
        elif type(entry) is Free:
            live.pop(entry.id, None)
        elif type(entry) is StepEnds:
            most = max(most, sum(live.values()))
    return max(most - played.report.memory.by_category.gradients_bytes, 0)


def accumulated_time(played: Played, factor: float) -> Time:
    """Of a step with `factor` times the rehearsed micro-batches, and still one update."""
    time = played.report.time
    if factor == 1 or not time.step_seconds or not time.step_seconds_range:
        return time
    setup, seen = played.rehearsed.setup, played.rehearsed.seen
    rest = Trace(each for each in seen.trace if type(each) is not Launch or each.context.phase != "optimizer")
    without_update = predict_step_seconds(rest, setup.gpu, setup.interconnect) or 0
    scale = 1 + (factor - 1) * min(without_update / time.step_seconds, 1)
    low, high = time.step_seconds_range
    return Time(step_seconds=time.step_seconds * scale, step_seconds_range=(low * scale, high * scale))
