"""One card's rehearsal as it would have gone on another, where nothing that the script saw would differ."""

from dataclasses import replace
from functools import cache

from windtunnel.analysis.memory import usable_bytes
from windtunnel.analysis.memory.lifetimes import replay
from windtunnel.core.hardware import Gpu
from windtunnel.core.trace.entries import Alloc, Entry, Fact, Free, Launch
from windtunnel.core.trace.shared import Kernel, TensorSpec
from windtunnel.core.trace.staging import TYPICAL_SM_COUNT, find_staging
from windtunnel.core.trace.trace import Trace
from windtunnel.rehearsal.attempt import card_facts
from windtunnel.rehearsal.compare.handlers import may_be_caught
from windtunnel.rehearsal.failures import find_failure
from windtunnel.rehearsal.full_card import positions_with
from windtunnel.rehearsal.rehearse import Rehearsed


def carry(rehearsed: Rehearsed, gpu: Gpu) -> Rehearsed | None:
    """None where the card could change the trace."""
    donor, seen = rehearsed.setup.gpu, rehearsed.seen
    before, after = card_facts(donor), card_facts(gpu)
    # The other facts are about the torch build, which stays.
    if any(before.get(fact.name) != after.get(fact.name) for fact in seen.all(Fact)):
        return None
    if any(each.peak_reserved_bytes for each in seen.others):
        return None  # Only one process's trace is kept.
    if any(each.outcome == "refused" for each in seen.all(Alloc)):
        return None  # The script, or cuDNN, did something else because that card was full.
    if find_failure(seen, rehearsed.setup) or (seen.end and seen.end.reason == "growth"):
        return None  # The trace is not whole, or ends where that card's size put an end to it.
    entries = _with_outcomes(_restaged(seen.trace, donor, gpu), gpu)
    carried = replace(seen, trace=Trace(entries))
    position = next(iter(positions_with(carried, "overflowed")), None)
    if position is not None and isinstance(first := entries[position], Alloc) and may_be_caught(first.context.stack):
        return None
    return Rehearsed(replace(rehearsed.setup, gpu=gpu), carried, position)


def _restaged(entries: Trace, donor: Gpu, gpu: Gpu) -> Trace:
    """With every request served, and each reduction's buffer, the last that its kernel takes, sized for `gpu`."""

    @cache
    def sizes(kernel: Kernel) -> list[int]:
        source = kernel.arguments.get("self")
        if not isinstance(source, TensorSpec) or not kernel.outputs or kernel.outputs[0].numel >= source.numel:
            return [0, 0]
        dims = kernel.arguments.get("dim")
        staging = find_staging(source.shape, source.stride, dims, kernel.outputs[0].item_bytes)
        cards = [(each.sm_count or TYPICAL_SM_COUNT, each.compute_capability) for each in (donor, gpu)]
        return [staging.size_bytes(*card) if staging else 0 for card in cards]

    result: list[Entry] = []
    last: tuple[int, Alloc] | None = None
    for position, entry in enumerate(entries):
        if type(entry) is Alloc:
            entry = entry._replace(outcome="served") if entry.outcome != "served" else entry
            last = (position, entry) if entry.use == "scratch" else None
        elif type(entry) is Launch and last:
            (place, buffer), (before, after), last = last, sizes(entry.kernel), None
            if buffer.size_bytes == before:
                result[place] = buffer._replace(size_bytes=after)
        result.append(entry)
    empty = {each.id for each in result if type(each) is Alloc and not each.size_bytes}
    return Trace(each for each in result if not (isinstance(each, Alloc | Free) and each.id in empty))


def _with_outcomes(entries: Trace, gpu: Gpu) -> list[Entry]:
    """From the first tensor that this card would refuse, all go past its size, as in a rehearsal."""
    served = replay(entries, usable_bytes(gpu), gpu.capacity_bytes).block_bytes
    result: list[Entry] = []
    refused: set[int] = set()
    is_full = False
    for entry in entries:
        if type(entry) is Alloc and (is_full or entry.id not in served):
            if entry.use == "optional-scratch":
                refused.add(entry.id)
                entry = entry._replace(outcome="refused")
            else:
                entry, is_full = entry._replace(outcome="overflowed"), True
        if type(entry) is not Free or entry.id not in refused:
            result.append(entry)
    return result
