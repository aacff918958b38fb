"""The changes that save memory, each with its fix and what it leaves of each allocation."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, partial
from math import log2
from typing import NamedTuple

from windtunnel.analysis.advice.arithmetic import best_half, model_products, short_name
from windtunnel.analysis.advice.attention_calls import find_unfused
from windtunnel.analysis.advice.autocast import autocast_fix, size_under_autocast
from windtunnel.analysis.advice.batches import find_batch_size, has_batch_norm, sized_by_the_batch
from windtunnel.analysis.advice.fusion import Fusion, lacks_bf16
from windtunnel.analysis.advice.logits import find_large_loss
from windtunnel.analysis.advice.loop import at_line, find_loader, find_loop
from windtunnel.analysis.advice.memory import expandable_segments_fix, saved_by_expandable_segments
from windtunnel.analysis.advice.optimizers import eight_bit_fix, fusable_optimizers, fused_fix
from windtunnel.analysis.advice.places import owner
from windtunnel.analysis.advice.scaling import trains_half_weights
from windtunnel.analysis.advice.sdpa import fused_code
from windtunnel.analysis.advice.subject import Resize, Subject
from windtunnel.analysis.memory.lifetimes import Life, find_peak
from windtunnel.analysis.timing.card import operand_dtype
from windtunnel.core.results.fix import Fix, join_fixes
from windtunnel.core.trace.notes import OwnCheckpointing, RepeatedBlock

_SPLITS = (2, 3, 4, 8, 16, 32, 64)
# A byte for each element, and an fp32 scale for each block of 256.
_8_BIT_BYTES = 1 + 4 / 256


class Remedy(NamedTuple):
    words: str
    fix: Fix
    cost: float
    """An order, not a measure: what costs no speed and keeps the numerics comes first."""
    resize: Resize = lambda life: 1
    starts: Mapping[Life, int] = {}
    """The allocations that are made later, with their new positions."""
    saves_bytes: int = 0
    """Of the gaps between tensors."""
    adds_bytes: int = 0
    kind: str = ""
    """Of two remedies of one kind, only one can be taken."""


def list_remedies(job: Subject) -> Iterator[Remedy]:
    if saved := saved_by_expandable_segments(job):
        fix = expandable_segments_fix(job)
        yield Remedy("expandable segments", fix, 1, saves_bytes=saved)
    yield from _fused_attention(job)
    batched = sized_by_the_batch(job)
    yield from _smaller_batches(job, batched)
    if job.trains:
        yield from _mixed_precision(job)
        yield from _loss_in_chunks(job)
        yield from _checkpointing(job, batched)
        yield from _leaner_optimizers(job)


def _fused_attention(job: Subject) -> Iterator[Remedy]:
    calls = [call for call in find_unfused(job) if call.backend != "math" or not lacks_bf16(job, call)]
    if fixes := {call: fix for call in calls if (fix := fused_code(job, call))}:
        texts = (
            fix if owner(call.softmax.context) else f"# For the attention{at_line(call.softmax.context.stack)}:\n{fix}"
            for call, fix in fixes.items()
        )
        whole = Fix(code="\n".join(dict.fromkeys(texts))).making("fused-attention")
        yield Remedy("fused attention", whole, 2, Fusion(job, fixes).resize)


def _mixed_precision(job: Subject) -> Iterator[Remedy]:
    if (dtype := best_half(job.gpu)) and all(operand_dtype(each.kernel) == "float32" for each in model_products(job)):
        name = short_name(dtype)
        yield Remedy(f"{name} autocast", autocast_fix(job, dtype), 3, partial(size_under_autocast, job))


def _loss_in_chunks(job: Subject) -> Iterator[Remedy]:
    if (loss := find_large_loss(job)) and loss.fix:
        yield Remedy("the loss in chunks", loss.fix, 5.5, loss.resize)


def _smaller_batches(job: Subject, batched: set[Life]) -> Iterator[Remedy]:
    """Only by whole factors, so that a step keeps its samples. Accumulated gradients are held throughout."""
    size, has_norm = find_batch_size(job) or 1, has_batch_norm(job)
    gradient_bytes = find_peak([life for life in job.lives if life.role == "gradients"])[0]
    # Batch norm raises on a single sample, unless that has several pixels.
    factors = [each for each in range(2, size // (1 + has_norm) + 1) if size % each == 0]
    splits = dict.fromkeys(next((each for each in factors if each >= least), 0) for least in _SPLITS)

    def resize(split: int, life: Life) -> float:
        return 0 if life.role == "gradients" else 1 / split if life in batched else 1

    caution = "Batch norm then takes its statistics from fewer samples." if has_norm else ""
    for split in filter(None, splits):
        yield Remedy(
            f"batches of {size // split:,}",
            _batch_fix(job, size, split).making("batch-size", size // split, caution=caution),
            3 + log2(split),
            partial(resize, split),
            adds_bytes=gradient_bytes,
            kind="batch",
        )


def _batch_fix(job: Subject, size: int, split: int) -> Fix:
    loop, loader = find_loop(job), find_loader(job)
    smaller = f"batch_size = {size // split}  # in place of {size}{at_line(loader.stack) if loader else ''}"
    if not job.trains:
        return Fix(code=smaller)
    by_hand = f"(loss / {split}).backward()\n# Clip, step() and zero_grad() only after {split} times as many batches."
    if not loop.accumulation:
        return Fix(code=f"{smaller}\n{by_hand}")
    count = loop.accumulation * split
    accumulating = loop.fix(
        by_hand,
        transformers=[f"per_device_train_batch_size={size // split}", f"gradient_accumulation_steps={count}"],
        lightning=[f"accumulate_grad_batches={count}"],
    )
    return accumulating if loop.batch_size else join_fixes(Fix(code=smaller), accumulating)


def _checkpointing(job: Subject, batched: set[Life]) -> Iterator[Remedy]:
    """Each block then keeps only its output, and backward makes the insides again, one block at a time."""
    kinds = {block.module: block.class_name for block in job.trace.of(RepeatedBlock)}

    @cache
    def block_of(module: str) -> str | None:
        return module if module in kinds else block_of(module.rpartition(".")[0]) if module else None

    passes: dict[int, list[tuple[str, Life]]] = defaultdict(list)
    reached: dict[int, int] = {}
    for life in job.lives:
        if life.context.phase == "recompute":
            return
        if life in batched and (block := block_of(life.context.module)):
            number = bisect_left(job.backwards, life.start)
            if life.context.phase == "forward":
                passes[number].append((block, life))
            else:
                reached.setdefault(number - 1, life.start)
    dropped: set[Life] = set()
    remade: dict[Life, int] = {}
    for number, made in passes.items():
        # The first block lives longest, so it stands for whichever one backward is in.
        count = next((index for index, (block, _) in enumerate(made) if block != made[0][0]), len(made))
        remade |= {life: reached[number] for _, life in made[:count] if reached.get(number, life.end) < life.end}
        dropped |= {life for _, life in made[count:]} - set(dict(made).values())
    if not dropped:
        return
    caution = "Batch norm then updates its running statistics twice a pass." if has_batch_norm(job) else ""
    fix = _checkpointing_fix(job, dict.fromkeys(kinds.values())).making("checkpointing", caution=caution)
    yield Remedy("checkpointing", fix, 6.5, lambda life: life not in dropped, starts=remade)


def _checkpointing_fix(job: Subject, kinds: Iterable[str]) -> Fix:
    for note in job.trace.of(OwnCheckpointing):
        setting = f"{note.method.removesuffix('_enable')}=True"
        return find_loop(job).fix(f"model.{note.method}()  # on the transformers model", transformers=[setting])
    return Fix(
        code="from torch.utils.checkpoint import checkpoint\n"
        f"# In place of each call of a {' or '.join(kinds)}:\n"
        "x = checkpoint(block, x, use_reentrant=False)"
    )


def _leaner_optimizers(job: Subject) -> Iterator[Remedy]:
    def without_scratch(life: Life) -> float:
        return bool(life.role or life.context.phase != "optimizer")

    for note in fusable_optimizers(job)[:1]:
        fix = fused_fix(job, note)
        yield Remedy("a fused optimizer", fix, 1.1, without_scratch, kind="optimizer")
    if fix_8_bit := eight_bit_fix(job):
        share = _8_BIT_BYTES / (2 if trains_half_weights(job) else 4)
        # transformers' Trainer keeps the state of embeddings in fp32.
        lookups = (each.context.module for each in job.launches if each.kernel.name == "embedding_dense_backward")
        whole = set(lookups) if find_loop(job).library == "transformers" else set()

        def resize(life: Life) -> float:
            if life.role != "optimizer_state":
                return without_scratch(life)
            return 4 * share if life.module in whole else share

        yield Remedy("an 8-bit optimizer", fix_8_bit, 12, resize, kind="optimizer")
