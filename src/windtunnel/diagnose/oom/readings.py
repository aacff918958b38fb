"""Readings such as `gtx-980:16:3800MiB`, and which of them show a preallocated pool instead of the job."""

from itertools import combinations

from msgspec.structs import replace

from windtunnel.core.errors import InputError
from windtunnel.core.hardware import Gpu, find_gpu
from windtunnel.core.results.oom import Reading
from windtunnel.core.units.counts import parse_count, read_option
from windtunnel.core.units.numbers import GIB, MIB, format_bytes, parse_bytes

_FORM = "Write GPU:BATCH:MEMORY, such as gtx-980:16:3800MiB, or gtx-1080-ti:25:oom for a run that failed."
_MAX_BATCH = 10**9
_MAX_READINGS = 200
# nvidia-smi counts memory that CUDA's total leaves out, up to a tenth on cards with ECC.
_MOST_OVER_CAPACITY = 1.1
# What TensorFlow leaves free, by the major compute capability (`MinSystemMemory` in its gpu_device.cc).
_TENSORFLOW_LEAVES_MIB = {6: 500, 7: 1050, 8: 1536, 9: 1800}
_JAX_SHARE = 0.75


def parse_readings(texts: list[str], own: Gpu | None) -> tuple[list[Reading], dict[str, Gpu]]:
    """The readings, and their cards by id. One may name `own`, which the catalog need not have."""
    if len(texts) > _MAX_READINGS:
        raise InputError(f"At most {_MAX_READINGS} readings are taken.")
    parsed = [_parse(text, own) for text in texts]
    cards = {card.id: card for _, card in parsed}
    return _mark_pools([reading for reading, _ in parsed], cards), cards


def _parse(text: str, own: Gpu | None) -> tuple[Reading, Gpu]:
    # From the right, since the name of a MIG slice has a colon of its own.
    fields = [field.strip() for field in text.rsplit(":", 2)]
    if len(fields) != 3:
        raise InputError(f"--reading {text[:100]!r} does not have three parts. {_FORM}")
    name, batch, memory = fields
    try:
        count = parse_count(batch)
    except InputError:
        count = 0
    if not 0 < count < _MAX_BATCH:
        raise InputError(f"The batch in --reading {text[:100]!r} is not a whole number from 1 up. {_FORM}")
    gpu = own if own and name.lower() in (own.id, own.name.lower()) else find_gpu(name)
    used = None if memory.lower() == "oom" else read_option("--reading", memory, parse_bytes)
    if used is not None and used < MIB:
        raise InputError(f"The memory in --reading {text!r} is under 1 MiB. Does it lack a unit? {_FORM}")
    if used is not None and used > _MOST_OVER_CAPACITY * gpu.capacity_bytes:
        raise InputError(f"--reading {text!r} is more than the {format_bytes(gpu.capacity_bytes)} of {gpu.id}.")
    return Reading(gpu=gpu.id, batch=count, used_bytes=used, capacity_bytes=gpu.capacity_bytes), gpu


def _mark_pools(readings: list[Reading], cards: dict[str, Gpu]) -> list[Reading]:
    """A reading is taken for a pool when all are the size that one framework takes, or when it ignores the batch."""
    measured = [(reading, reading.used_bytes) for reading in readings if reading.used_bytes]
    rises: set[str] = set()
    flat: set[str] = set()
    for (small, less), (large, more) in combinations(sorted(measured, key=lambda pair: pair[0].batch), 2):
        if small.gpu == large.gpu and small.batch < large.batch:
            if more - less > less / 500:
                rises.add(small.gpu)
            elif less - more <= less / 500 and large.batch >= 1.25 * small.batch:
                flat.add(small.gpu)
    all_pools = not rises and any(
        all(is_pool(cards[reading.gpu], used) for reading, used in measured)
        for is_pool in (_is_tensorflow_pool, _is_jax_pool)
    )
    return [
        replace(reading, looks_preallocated=bool(reading.used_bytes) and (all_pools or reading.gpu in flat - rises))
        for reading in readings
    ]


def _is_tensorflow_pool(gpu: Gpu, used: int) -> bool:
    leaves = _TENSORFLOW_LEAVES_MIB[min(max(gpu.compute_capability[0], 6), 9)] * MIB
    # It takes what is free, and a desktop may have had a few percent.
    return used >= 0.95 * gpu.capacity_bytes - leaves


def _is_jax_pool(gpu: Gpu, used: int) -> bool:
    # The context comes on top of the share.
    return -0.01 * gpu.capacity_bytes <= used - _JAX_SHARE * gpu.capacity_bytes <= 0.8 * GIB
