"""Whatever is asked of it, the allocator's counters agree with its segments, and no memory is lost or shared."""

import random
from contextlib import suppress
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from windtunnel.core.allocator import CachingAllocator, OutOfMemory, Settings
from windtunnel.core.allocator.settings import MIB

LIMIT = 400 * MIB
SETTINGS = [
    "",
    "expandable_segments:True",
    "expandable_segments:True,max_split_size_mb:32,large_segment_size_mb:12",
    "max_split_size_mb:32,roundup_power2_divisions:4",
    "garbage_collection_threshold:0.5,per_process_memory_fraction:0.8",
]


def act(allocator, live, chance):
    roll = chance.random()
    if roll < 0.55:
        with suppress(OutOfMemory):
            live.append(allocator.allocate(int(2 ** chance.uniform(15, 27)), chance.choice([0, 0, 1])))
    elif roll < 0.9 and live:
        allocator.free(live.pop(chance.randrange(len(live))))
    elif roll < 0.96 and live:
        allocator.record_stream(chance.choice(live), 1)
    else:
        chance.choice([allocator.synchronize, allocator.empty_cache])()


def check(allocator, live):
    segments, stats = allocator.segments(), allocator.stats()
    blocks = [block for segment in segments for block in segment["blocks"]]
    assert all(a["address"] + a["size"] <= b["address"] for a, b in pairwise(blocks))
    assert all(block.address % 512 == 0 and block.size >= block.requested for block in live)
    held = {(block["address"], block["size"]) for block in blocks if block["state"] == "active_allocated"}
    assert held == {(block.address, block.size) for block in live}
    for segment in segments:
        assert not any(a["state"] == b["state"] == "inactive" for a, b in pairwise(segment["blocks"]))
    split = [each for each in segments if len(each["blocks"]) > 1 and not each["is_expandable"]]
    idle = [block["size"] for each in split for block in each["blocks"] if block["state"] == "inactive"]
    expected = {
        "reserved_bytes": sum(segment["total_size"] for segment in segments),
        "allocated_bytes": sum(block.size for block in live),
        "active_bytes": sum(segment["active_size"] for segment in segments),
        "requested_bytes": sum(segment["requested_size"] for segment in segments),
        "inactive_split": len(idle),
        "inactive_split_bytes": sum(idle),
    }
    assert {name: stats[name]["all"]["current"] for name in expected} == expected
    assert allocator.peak_reserved_bytes <= LIMIT


@pytest.mark.parametrize("settings", SETTINGS)
@given(seed=st.integers())
def test_the_books_balance(settings, seed):
    chance = random.Random(seed)
    allocator, live = CachingAllocator(Settings.parse(settings), LIMIT), []
    for step in range(120):
        act(allocator, live, chance)
        if step % 30 == 29:
            check(allocator, live)
    for block in live:
        allocator.free(block)
    allocator.empty_cache()
    assert (allocator.reserved_bytes, allocator.segments()) == (0, [])
