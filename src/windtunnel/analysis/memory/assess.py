"""From a trace and a card to the memory section of a report."""

from collections.abc import Sequence

from windtunnel.analysis.memory.breakdown import break_down
from windtunnel.analysis.memory.growth import find_growth
from windtunnel.analysis.memory.lives import list_lives
from windtunnel.analysis.memory.replay import least_reserved_bytes, replay
from windtunnel.core.hardware import Gpu
from windtunnel.core.results.run import Memory, Moment
from windtunnel.core.trace.entries import Alloc, Entry, Outside
from windtunnel.core.trace.shared import users_line
from windtunnel.core.trace.steps import Steps

CONTEXT_BYTES = 512 << 20
"""The CUDA context and its loaded kernels. Out-of-memory messages of running jobs imply 0.33 to 0.69 GiB."""
# A margin is narrow within the context's spread plus a share of the need: more than our worst error in allocated
# memory on measured runs, since fragmentation adds to that.
_NARROW_BYTES, _NARROW_SHARE = 256 << 20, 0.05


def usable_bytes(gpu: Gpu) -> int:
    """The most that the allocator can reserve."""
    return max(gpu.capacity_bytes - CONTEXT_BYTES, 0)


def assess_memory(entries: Sequence[Entry], steps: Steps, gpu: Gpu, failure_position: int | None = None) -> Memory:
    """`failure_position` is the allocation that a real card would refuse and the script not recover from."""
    played = replay(entries, usable_bytes(gpu), gpu.capacity_bytes)
    allocator = played.allocator
    failure = None if failure_position is None else _moment(entries, steps, failure_position)
    needed = allocator.peak_reserved_bytes
    if failure is None:
        needed = min(needed, least_reserved_bytes(entries, gpu.capacity_bytes))
    nccl_bytes = sum(entry.size_bytes for entry in entries if type(entry) is Outside)
    room = min(usable_bytes(gpu) - nccl_bytes, allocator.allowed_bytes or gpu.capacity_bytes) - needed
    lives = list_lives(entries)
    by_category, by_module, by_line = break_down(entries, lives, steps, played)
    return Memory(
        fits=failure is None,
        peak_allocated_bytes=allocator.peak_allocated_bytes,
        peak_reserved_bytes=allocator.peak_reserved_bytes,
        peak_process_bytes=allocator.peak_reserved_bytes + CONTEXT_BYTES + nccl_bytes,
        capacity_bytes=gpu.capacity_bytes,
        needed_bytes=needed + CONTEXT_BYTES + nccl_bytes,
        nccl_bytes=nccl_bytes,
        is_narrow=abs(room) < _NARROW_BYTES + _NARROW_SHARE * needed + nccl_bytes,
        peak=_moment(entries, steps, played.peak_position),
        first_failure=failure,
        by_category=by_category,
        by_module=by_module,
        by_line=by_line,
        growth=find_growth(lives, steps, room, failure.step if failure else None),
    )


def _moment(entries: Sequence[Entry], steps: Steps, position: int) -> Moment:
    entry = entries[position]
    if not isinstance(entry, Alloc):  # Nothing was ever served.
        return Moment(step=1, phase="forward", file=None, line=None)
    file, line = users_line(entry.context.stack)  # The line that runs at that moment: in backward, the call to it.
    return Moment(step=steps.number_at(position), phase=entry.context.phase, file=file, line=line)
