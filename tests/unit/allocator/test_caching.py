import pytest

from windtunnel.core.allocator import CachingAllocator, OutOfMemory, Settings, falling_addresses
from windtunnel.core.allocator.settings import MIB


def make(settings="", limit_mib=None, **options):
    return CachingAllocator(Settings.parse(settings), None if limit_mib is None else limit_mib * MIB, **options)


def cache(allocator, *sizes_mib):
    """Leave idle segments of these sizes in the cache."""
    blocks = [allocator.allocate(size * MIB) for size in sizes_mib]
    for block in blocks:
        allocator.free(block)
    return blocks


def segment_mibs(allocator):
    return [segment["total_size"] // MIB for segment in allocator.segments()]


@pytest.mark.parametrize(
    ("requested", "allocated", "reserved"),
    [
        (1, 512, 2 * MIB),
        (MIB, MIB, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (10 * MIB, 10 * MIB, 10 * MIB),
        (10 * MIB + 1, 10 * MIB + 512, 12 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),
    ],
)
def test_rounding_segments_and_the_unsplit_rest(requested, allocated, reserved):
    allocator = make()
    block = allocator.allocate(requested)
    assert (block.requested, block.size, allocator.reserved_bytes) == (requested, allocated, reserved)


def test_the_smallest_fit_is_taken_and_a_tie_goes_to_the_older_segment():
    for options, winner in (({}, 1), ({"place": falling_addresses()}, 2)):
        allocator = make(**options)
        blocks = cache(allocator, 64, 32, 32)
        assert allocator.allocate(16 * MIB).address == blocks[winner].address


def test_a_freed_block_still_tells_what_it_was_and_cannot_be_freed_again():
    allocator = make()
    block = allocator.allocate(1000)
    before = (block.address, block.size, block.requested)
    allocator.free(block)
    allocator.allocate(4000)
    assert (block.address, block.size, block.requested) == before
    with pytest.raises(ValueError, match="freed already"):
        allocator.free(block)


def test_streams_do_not_share_their_caches():
    allocator = make()
    cache(allocator, 32)
    allocator.allocate(32 * MIB, stream=7)
    assert [segment["stream"] for segment in allocator.segments()] == [0, 7]


@pytest.mark.parametrize(("stream", "reused"), [(0, True), (7, False)])
def test_a_block_used_by_another_stream_waits_for_a_synchronisation(stream, reused):
    allocator = make()
    block = allocator.allocate(32 * MIB)
    allocator.record_stream(block, stream)
    allocator.free(block)
    assert allocator.allocated_bytes == 0
    assert (allocator.allocate(32 * MIB).address == block.address) == reused
    allocator.synchronize()
    assert (allocator.allocate(32 * MIB).address == block.address) != reused


def test_a_full_card_empties_the_cache_and_retries():
    allocator = make(limit_mib=100)
    cache(allocator, 40, 40)
    allocator.allocate(60 * MIB)
    assert (segment_mibs(allocator), allocator.retries, allocator.peak_reserved_bytes) == ([60], 1, 80 * MIB)


def test_a_split_segment_cannot_be_released_and_the_error_names_the_segment():
    allocator = make(limit_mib=100)
    cache(allocator, 80)
    allocator.allocate(2 * MIB)
    with pytest.raises(OutOfMemory) as caught:
        allocator.allocate(79 * MIB)
    assert caught.value.tried_bytes == 80 * MIB
    assert allocator.stats()["num_ooms"] == 1
    allocator.allocate(79 * MIB, overflow=True)
    assert allocator.reserved_bytes == 160 * MIB


def test_oversize_blocks_are_not_split_and_waste_little():
    allocator = make("max_split_size_mb:64")
    (idle,) = cache(allocator, 100)
    assert allocator.allocate(30 * MIB).address != idle.address
    assert allocator.allocate(80 * MIB).address != idle.address
    assert allocator.allocate(82 * MIB).size == 100 * MIB
    assert allocator.stats()["oversize_allocations"]["current"] == 2


@pytest.mark.parametrize(("request_mib", "left"), [(70, [30, 64, 200, 70]), (250, [30, 64, 250])])
def test_oversize_segments_go_first_and_only_as_many_as_needed(request_mib, left):
    allocator = make("max_split_size_mb:64", limit_mib=400)
    cache(allocator, 30, 64, 100, 200)
    allocator.allocate(request_mib * MIB)
    assert (segment_mibs(allocator), allocator.retries) == (left, 0)


def test_the_memory_fraction_is_a_share_of_the_whole_card():
    allocator = make("per_process_memory_fraction:0.5", limit_mib=150, total_bytes=200 * MIB)
    allocator.allocate(100 * MIB)
    with pytest.raises(OutOfMemory):
        allocator.allocate(1)


@pytest.mark.parametrize(("fraction", "left"), [(0.5, [40, 50]), (1, [30, 40, 50])])
def test_garbage_collection_drops_the_longest_idle_but_only_under_a_fraction(fraction, left):
    allocator = make(f"garbage_collection_threshold:0.25,per_process_memory_fraction:{fraction}", limit_mib=400)
    cache(allocator, 30, 40)
    cache(allocator, 40)
    allocator.allocate(50 * MIB)
    assert segment_mibs(allocator) == left


def test_an_expandable_segment_grows_in_place():
    allocator = make("expandable_segments:True")
    (first,) = cache(allocator, 30)
    assert allocator.allocate(50 * MIB).address == first.address
    assert segment_mibs(allocator) == [60]


def test_a_full_card_unmaps_the_free_pages_between_blocks():
    allocator = make("expandable_segments:True", limit_mib=140)
    _, middle, _ = (allocator.allocate(size * MIB) for size in (10, 60, 10))
    allocator.free(middle)
    allocator.allocate(100 * MIB)
    assert segment_mibs(allocator) == [20, 120]


def test_expandable_blocks_are_left_alone_once_switched_off():
    allocator = make("expandable_segments:True")
    cache(allocator, 40)
    allocator.settings = Settings()
    allocator.allocate(40 * MIB)
    assert [segment["is_expandable"] for segment in allocator.segments()] == [True, False]


def test_statistics_and_their_resets():
    allocator = make()
    cache(allocator, 32)
    allocator.allocate(1000)
    stats = allocator.stats()
    assert stats["allocation"]["all"] == {"current": 1, "peak": 1, "allocated": 2, "freed": 1}
    assert stats["inactive_split_bytes"]["small_pool"]["current"] == 2 * MIB - 1024
    assert (stats["num_device_alloc"], stats["max_split_size"], allocator.requested_bytes) == (2, -1, 1000)
    allocator.reset_peaks()
    allocator.reset_accumulated()
    assert allocator.stats()["allocated_bytes"]["all"] == {"current": 1024, "peak": 1024, "allocated": 0, "freed": 0}
