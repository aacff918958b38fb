"""Memory that is held for nothing."""

from bisect import bisect_left
from collections.abc import Iterator

from windtunnel.analysis.advice.logits import find_large_loss
from windtunnel.analysis.advice.loop import find_loop
from windtunnel.analysis.advice.places import Site, at, frames, model_call, site
from windtunnel.analysis.advice.subject import WORTH_A_WARNING, Subject
from windtunnel.analysis.memory.lifetimes import Life, find_peak, least_reserved_bytes
from windtunnel.core.results.codes import Code
from windtunnel.core.results.common import Finding, Gain
from windtunnel.core.results.fix import Fix
from windtunnel.core.trace.entries import AllocatorSettings, BackwardBegins, Entry, Launch
from windtunnel.core.trace.notes import GraphBuilt, NotReached
from windtunnel.core.trace.shared import Context, Frame
from windtunnel.core.trace.trace import Trace
from windtunnel.core.units.numbers import format_bytes

_EXPANDABLE = "expandable_segments:True"
_ZERO_AT_ONCE = "optimizer.step()\noptimizer.zero_grad()  # at once, and without set_to_none=False"
_ZERO_IN_LIGHTNING = """\
def optimizer_step(self, *args, **kwargs):  # in the LightningModule
    super().optimizer_step(*args, **kwargs)
    self.zero_grad()"""
_MIN_SHARE_OF_THE_CARD = 0.005
# Without a graph, a layer's input, its output and a residual are alive at once.
_ALIVE_WITHOUT_A_GRAPH = 3


def kept_across_steps(job: Subject) -> Iterator[Finding]:
    """A result of one pass that a variable holds while the next pass makes its successor."""
    # Growth has a finding of its own, and a trainer's variables are not the user's to delete.
    if job.memory.growth or find_loop(job).library:
        return
    ends = job.backwards or job.steps.ends
    stale = _outliving_their_successors(job, ends)
    earlier = bisect_left(ends, job.peak_position + 1)
    held = [life for life in stale if life.spans(job.peak_position) and bisect_left(ends, life.start) < earlier]
    gain = Gain(memory_bytes=min(sum(map(_size, held)), job.bytes_saved(lambda life: life not in stale)))
    if _is_noticeable(job, gain):
        yield Finding(
            code=Code.KEPT_ACROSS_STEPS,
            severity=job.severity(gain),
            message="A result of this call is still held at the next pass's peak: a variable keeps it until it is "
            "replaced.",
            fix=Fix(code="del output  # as soon as it has been used"),
            gain=gain,
            **at(model_call(max(held, key=_size).context)),
        )


def gradients_kept(job: Subject) -> Iterator[Finding]:
    """With one backward pass to a step, the last step's gradients need not lie under this step's activations."""
    updates = [end for end in job.steps.ends if end < job.peak_position] if job.steps.kind == "optimizer" else []
    if not updates or any(sum(type(entry) is BackwardBegins for entry in step) != 1 for step in job.window):
        return
    # DistributedDataParallel's buckets are made outside backward, and stay whatever the script does.
    old = [life for life in job.lives if life.role == "gradients" and life.context.phase == "backward"]
    old = [life for life in old if life.start < updates[-1] and life.spans(job.peak_position)]
    backward = next((each for each in job.backwards if each > updates[-1]), None)
    if not old or backward is None:
        return
    # They would be made anew in the course of backward, so only a peak that comes early in it is lowered.
    renewed = _renewed_in_backward(job, set(old), backward)
    gain = Gain(memory_bytes=min(sum(map(_size, old)), find_peak(job.lives)[0] - renewed))
    if _is_noticeable(job, gain) and isinstance(entry := job.trace[backward], BackwardBegins):
        yield Finding(
            code=Code.GRADIENTS_KEPT,
            severity=job.severity(gain),
            message="The last step's gradients are held through this step's forward pass.",
            fix=Fix(code=_ZERO_IN_LIGHTNING if find_loop(job).library == "lightning" else _ZERO_AT_ONCE),
            gain=gain,
            **at(entry.context),
        )


def evaluation_with_gradients(job: Subject) -> Iterator[Finding]:
    differentiated = {_lines(frame) for context in _forward_calls(job) for frame in frames(context)}
    notes = [
        note for note in job.trace.of(GraphBuilt) if _lines(note.stack) not in differentiated and _is_over(job, note)
    ]
    if notes:
        calls = {_lines(note.stack) for note in notes}
        inside = {
            context
            for context in {life.context for life in job.lives}
            if context.module and context.grad_enabled and any(_lines(frame) in calls for frame in frames(context))
        }
        made = [life for life in job.lives if life.context in inside and life.kernel and not life.role]
        needed = set(
            sorted((life for life in made if life.spans(job.peak_position)), key=_size)[-_ALIVE_WITHOUT_A_GRAPH:]
        )
        freed = set(made) - needed
        saved = job.bytes_saved(lambda life: life not in freed)
        yield Finding(
            code=Code.EVALUATION_WITH_GRADIENTS,
            # A plain mistake, so it counts however much room the card has.
            severity="warning" if saved >= WORTH_A_WARNING * job.memory.needed_bytes else "info",
            message="This call keeps its activations for a backward pass that never comes."
            + ("" if notes[0].is_in_training_mode else " model.eval() does not prevent that."),
            fix=Fix(code="with torch.no_grad():"),
            gain=Gain(memory_bytes=saved),
            **at(notes[0].stack),
        )


def fp32_logits(job: Subject) -> Iterator[Finding]:
    if (loss := find_large_loss(job)) and _is_noticeable(job, gain := job.gain(resize=loss.resize)):
        logits = loss.launch.kernel.outputs[0]
        yield Finding(
            code=Code.FP32_LOGITS,
            severity=job.severity(gain) if loss.fix else "info",
            message=f"The loss holds the logits ({' by '.join(f'{size:,}' for size in logits.shape)}) several "
            f"times over, at {format_bytes(4 * logits.numel)} in fp32. In chunks, few exist at once, and they are "
            "computed twice.",
            fix=loss.fix,
            gain=gain,
            **at(loss.launch.context),
        )


def fragmentation(job: Subject) -> Iterator[Finding]:
    gain = Gain(memory_bytes=saved_by_expandable_segments(job), change="expandable-segments")
    if (gain.memory_bytes or 0) >= WORTH_A_WARNING * job.memory.needed_bytes:
        yield Finding(
            code=Code.FRAGMENTATION,
            # Where the job does not fit, how-to-fit says whether this helps enough.
            severity="info" if job.memory.fits is False else job.severity(gain),
            message="Free memory lies in gaps between tensors, too small to use again. Expandable segments close them.",
            fix=expandable_segments_fix(job),
            gain=gain,
            file=job.memory.peak.file,
            line=job.memory.peak.line,
        )


def expandable_segments_fix(job: Subject) -> Fix:
    """A new value would drop the script's own settings, or be overridden by them."""
    if any(settings.text for settings in job.trace.of(AllocatorSettings)):
        return Fix(code=f"# Add {_EXPANDABLE} to the allocator's present settings.").making("expandable-segments")
    return Fix("", f"export PYTORCH_ALLOC_CONF={_EXPANDABLE}  # in the shell").making("expandable-segments")


def saved_by_expandable_segments(job: Subject) -> int:
    """Of the capacity that the job needs, by playing its allocations again. Nothing where the card has room."""
    reserved = job.allocator_bytes
    if not job.is_memory_short or reserved - job.memory.peak_allocated_bytes < 0.01 * reserved:
        return 0
    settings = AllocatorSettings(_EXPANDABLE)
    entries: list[Entry] = [settings]
    for entry in job.trace:
        entries += [entry, settings] if type(entry) is AllocatorSettings else [entry]
    return max(reserved - least_reserved_bytes(Trace(entries), job.gpu.capacity_bytes), 0)


def _outliving_their_successors(job: Subject, ends: list[int]) -> set[Life]:
    made = [life for life in job.lives if life.kernel and life.context.module and life.context.phase == "forward"]
    births: dict[Site, list[int]] = {}
    for life in made:
        births.setdefault(site(life.context), []).append(life.start)

    def is_stale(life: Life) -> bool:
        index, same = bisect_left(ends, life.start), births[site(life.context)]
        successor = bisect_left(same, ends[index]) if index < len(ends) else len(same)
        return not life.role and successor < len(same) and same[successor] < life.end

    return set(filter(is_stale, made))


def _renewed_in_backward(job: Subject, gradients: set[Life], backward: int) -> int:
    """The peak of one step if its gradients came to be only as backward reaches their modules."""
    start = max(end for end in job.steps.ends if end < backward)
    stop = min((end for end in job.steps.ends if end > backward), default=len(job.trace))
    launches = ((position, job.trace[position]) for position in reversed(range(backward, stop)))
    reached = {each.context.module: position for position, each in launches if type(each) is Launch}
    lives = [life for life in job.lives if life.end > (backward if life in gradients else start) and life.start < stop]
    return find_peak(lives, starts={life: reached.get(life.context.module, backward) for life in gradients})[0]


def _is_noticeable(job: Subject, gain: Gain) -> bool:
    least = max(WORTH_A_WARNING * job.memory.peak_allocated_bytes, _MIN_SHARE_OF_THE_CARD * job.memory.capacity_bytes)
    return (gain.memory_bytes or 0) >= least


def _forward_calls(job: Subject) -> set[Context]:
    return {launch.context.forward for launch in job.all_launches if launch.context.forward}


def _is_over(job: Subject, note: GraphBuilt) -> bool:
    """Whether the rehearsal went on long enough for a backward pass to have come."""
    if not note.is_in_training_mode:
        return True
    if job.trains:
        return bool(job.steps.ends and job.steps.ends[-1] > job.trace.index(note))
    return len(job.steps.ends) > 1 and not job.trace.of(NotReached)


def _lines(stack: Frame | None) -> tuple[tuple[str, int], ...]:
    return tuple((frame.file, frame.line) for frame in stack.outwards()) if stack else ()


def _size(life: Life) -> int:
    return life.size_bytes


RULES = (kept_across_steps, gradients_kept, evaluation_with_gradients, fp32_logits, fragmentation)
