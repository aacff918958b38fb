"""Time that the GPU spends waiting, and work that it need not do."""

from collections import Counter
from collections.abc import Iterable, Iterator
from math import ceil
from statistics import median

from windtunnel.analysis.advice.edits import dropping
from windtunnel.analysis.advice.loop import at_line, find_loader, find_loop
from windtunnel.analysis.advice.optimizers import is_the_updates
from windtunnel.analysis.advice.places import also_at, at, heaviest, model_call, owner
from windtunnel.analysis.advice.subject import Subject
from windtunnel.core.results.codes import Code
from windtunnel.core.results.common import Finding, Gain
from windtunnel.core.results.fix import Fix
from windtunnel.core.trace.causes import SyncCause
from windtunnel.core.trace.entries import Collective, Copy, Entry, LoaderWait, Sync
from windtunnel.core.trace.notes import Compilation
from windtunnel.core.units.numbers import format_bytes, format_seconds

_SEND = 'x = x.to("cuda", non_blocking=True)'
_MAKE_IT_THERE = 'x = torch.full(..., device="cuda")  # or keep it in a buffer'
_READ_LATER = "total += loss.detach()  # call .item() or print only every 50 steps"
_SYNC_FIXES = {
    SyncCause.EXPLICIT: "# Remove the synchronize(). To time kernels, use torch.cuda.Event.",
    SyncCause.SIZE_OF: "y = torch.where(mask, x, 0)  # a fixed shape in place of x[mask]\n"
    "mean = y.sum() / mask.sum()  # since y.mean() would count the zeros",
}
_CUDA_GRAPHS = 'model.compile(mode="reduce-overhead")  # CUDA graphs, for fixed shapes'
_MIN_TRITON_CAPABILITY = (7, 0)
_LAUNCH_BOUND_BUSY_SHARE = 0.8
# A smaller copy is staged at once, and pinning it gains nothing (CUDA Programming Guide, "Concurrent Execution").
_MIN_COPY_BYTES = 64 << 10
# A shorter wait is as much this machine's noise as the loader's work.
_MIN_WAIT_SECONDS = 2e-3
_MAX_WORKERS = 16
_STEPS_FOR_A_HABIT = 3


def synchronisation(job: Subject) -> Iterator[Finding]:
    waits = _waits_in_every_step(job)
    own = [sync for sync in waits if not owner(sync.context)]
    if not waits:
        return
    first, removed = Counter(own or waits).most_common(1)[0][0], set(own or waits)
    # A blocking copy waits just the same, so nothing is gained until it goes too.
    uploads = {each for each in job.in_window() if type(each) is Sync and each.cause == SyncCause.UPLOAD}
    gain = job.gain(dropping(lambda entry: type(entry) is Sync and (entry in removed or entry in uploads)))
    count, place = round(len(own or waits) / len(job.window)), at(first.context)
    fix = next((fix for cause, fix in _SYNC_FIXES.items() if first.cause.startswith(cause)), _READ_LATER)
    if uploads and not find_loop(job).library:
        fix += f"\n{_SEND}  # a blocking copy waits too"
    yield Finding(
        code=Code.SYNC_IN_STEP,
        severity=job.severity(gain) if own else "info",
        message=f"{'The host' if own else f'Inside {owner(first.context)}, the host'} waits for the GPU "
        f"{'once' if count == 1 else f'{count:,} times'} a step ({first.cause}), and the GPU then idles until new "
        f"work is queued.{also_at((sync.context for sync in own), place)}",
        fix=Fix(code=fix) if own else None,
        gain=gain,
        **place,
    )


def launch_bound(job: Subject) -> Iterator[Finding]:
    has_graphs = any(note.outcome == "no-cuda-graphs" for note in job.trace.of(Compilation))
    if not job.step_seconds or not job.launches or has_graphs:
        return
    # Waits and copies have rules of their own.
    launching = job.seconds_after(dropping(lambda entry: type(entry) in (Sync, Copy, LoaderWait, Collective)))
    if launching and job.busy_seconds < _LAUNCH_BOUND_BUSY_SHARE * launching:
        gain, count = job.saving(launching - job.busy_seconds), job.launches.total() / len(job.window)
        in_model = [launch for launch in job.launches if launch.context.module]
        yield Finding(
            code=Code.LAUNCH_BOUND,
            severity=job.severity(gain),
            message=f"The GPU is busy {job.busy_seconds / job.step_seconds:.0%} of the step: its {count:,.0f} kernels "
            f"take {format_seconds(job.busy_seconds / count)} each, less than Python needs to launch them. "
            "A larger batch would cost almost no time.",
            fix=find_loop(job).fix(_CUDA_GRAPHS, transformers=['torch_compile_mode="reduce-overhead"'])
            if job.gpu.compute_capability >= _MIN_TRITON_CAPABILITY
            else None,
            gain=gain,
            **at(model_call(heaviest(job, in_model or job.launches).context)),
        )


def unpinned_copies(job: Subject) -> Iterator[Finding]:
    uploads = [entry for entry in job.in_window() if type(entry) is Copy and entry.to_device]
    slow = [each for each in uploads if each.blocking or not each.pinned]
    size_bytes = sum(each.size_bytes for each in slow) / len(job.window)
    if not slow or not job.steps.steady_spans:
        return

    def edit(entry: Entry) -> list[Entry]:
        if type(entry) is Copy and entry.to_device:
            return [entry._replace(pinned=True, blocking=False)]
        return [] if type(entry) is Sync and entry.cause == SyncCause.UPLOAD else [entry]

    gain, largest = job.gain(edit), max(slow, key=lambda each: each.size_bytes)
    is_batch, is_own = largest.size_bytes >= _MIN_COPY_BYTES or not largest.context.module, not owner(largest.context)
    if size_bytes >= _MIN_COPY_BYTES or job.severity(gain) == "warning":
        place = at(largest.context)
        yield Finding(
            code=Code.UNPINNED_COPY,
            severity=job.severity(gain) if is_own or is_batch else "info",
            message=f"{format_bytes(size_bytes)} a step goes to the GPU "
            f"{'in a blocking copy' if largest.pinned else 'from pageable memory'}, so the host cannot work ahead."
            + also_at((each.context for each in slow), place),
            fix=_copy_fix(job, largest) if is_batch else Fix(code=_MAKE_IT_THERE),
            gain=gain,
            **place,
        )


def starving_loader(job: Subject) -> Iterator[Finding]:
    """The report's step time leaves the loader out, so this gain is on top of it."""
    step, starved, loader = job.time.step_seconds, job.time.starved_step_seconds, find_loader(job)
    wait = median(sum(entry.seconds for entry in each if type(entry) is LoaderWait) for each in job.window)
    if not step or not starved or not loader or wait < _MIN_WAIT_SECONDS:
        return
    workers = loader.workers
    wanted = max(min(ceil(1.5 * max(workers, 1) * wait / step), _MAX_WORKERS), workers + 2)
    saved = min(starved - step, wait)
    gain = Gain(step_seconds=saved, step_share=saved / (step + saved))
    yield Finding(
        code=Code.STARVING_LOADER,
        # How well workers keep up depends on the cores, and the rented machine has others.
        severity="info" if workers else job.severity(gain),
        message=f"A step takes {format_seconds(step)}, and waits {format_seconds(wait)} for a loader with "
        f"{workers or 'no'} workers. The wait was measured on this machine's CPU."
        + " Each worker gives all of an iterable data set, unless that splits itself among them."
        * loader.is_iterable,
        fix=find_loop(job).fix(
            f"num_workers={wanted},  # in this DataLoader", transformers=[f"dataloader_num_workers={wanted}"]
        ),
        gain=gain,
        **at(loader.stack),
    )


def _copy_fix(job: Subject, copy: Copy) -> Fix:
    loop, loader = find_loop(job), find_loader(job)
    pin = f"pin_memory=True,  # in the DataLoader{at_line(loader.stack)}" if loader else "x = x.pin_memory()"
    # Lightning's own copies do not block.
    lines = [_SEND] if copy.blocking or not owner(copy.context) else []
    settings = ['accelerator_config={"non_blocking": True}']
    if not copy.pinned:
        lines, settings = [pin, *lines], ["dataloader_pin_memory=True", *settings]
    return loop.fix("\n".join(lines), transformers=settings)


def _waits_in_every_step(job: Subject) -> list[Sync]:
    """A line that waits only now and then, to log, is as it should be."""

    def waits_in(entries: Iterable[Entry]) -> list[Sync]:
        syncs = (each for each in entries if type(each) is Sync and each.cause != SyncCause.UPLOAD)
        return [each for each in syncs if not is_the_updates(each.context)]

    steps = [waits_in(step) for step in job.trace.steady_steps[-_STEPS_FOR_A_HABIT:]]
    always = set.intersection(*({sync.context.source() for sync in step} for step in steps)) if steps else set()
    return [sync for sync in waits_in(job.in_window()) if sync.context.source() in always]


RULES = (synchronisation, launch_bound, unpinned_copies, starving_loader)
