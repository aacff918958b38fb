from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from windtunnel.core.allocator import Settings, settings_text
from windtunnel.core.allocator.settings import MIB


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", Settings()),
        ("backend:native,pinned_num_register_threads:8,throw_on_cudamalloc_oom:False", Settings()),
        (" expandable_segments : True ,", Settings(expandable_segments=True)),
        ("max_split_size_mb:128MB", Settings(max_split_bytes=128 * MIB)),
        ("max_split_size_mb:-1", Settings()),
        ("max_non_split_rounding_mb:64", Settings(max_non_split_rounding_bytes=64 * MIB)),
        ("large_segment_size_mb:64", Settings(large_segment_bytes=64 * MIB, max_non_split_rounding_bytes=64 * MIB)),
        ("garbage_collection_threshold:.8", Settings(garbage_collection_threshold=0.8)),
        ("per_process_memory_fraction:0.5", Settings(per_process_memory_fraction=0.5)),
        ("roundup_power2_divisions:[4:1,8:2,>:4]", Settings(roundup_power2_divisions=(1, 1, 1, 2, *[4] * 12))),
        ("backend:cudaMallocAsync", Settings(unmodelled=("backend:cudaMallocAsync",))),
    ],
)
def test_what_pytorch_accepts(text, expected):
    assert Settings.parse(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_split_size_mb=128", "Unrecognized key 'max_split_size_mb=128'"),
        ("max_split_size_mb:19", "max_split_size_mb too small, must be >= 20"),
        ("max_split_size_mb:32,large_segment_size_mb:64", "must be >= 64"),
        ("max_split_size_mb:", "has no value"),
        ("max_split_size_mb:abc", "stoull"),
        ("large_segment_size_mb:10", "must be > 10 MB"),
        ("expandable_segments:true", "Expected 'True' or 'False' at index 2 in ConfigTokenizer but got 'true'"),
        ("garbage_collection_threshold:0,6", "garbage_collect_threshold is invalid"),
        ("per_process_memory_fraction:1.1", "per_process_memory_fraction is invalid"),
        ("roundup_power2_divisions:3", "divisions has to be power of 2"),
        ("roundup_power2_divisions:[3:2]", "intervals have to be power of 2"),
        ("roundup_power2_divisions:[256:1", "closing bracket"),
        ("backend:other", "Unknown allocator backend"),
    ],
)
def test_what_pytorch_refuses(text, message):
    with pytest.raises(ValueError, match=message):
        Settings.parse(text)


@given(st.lists(st.sampled_from(["roundup_power2_divisions", "max_split_size_mb", *":,[]>", "0", "4", "64", "True"])))
def test_any_text_is_read_or_refused(tokens):
    with suppress(ValueError):
        assert Settings.parse("".join(tokens)).block_bytes(3 * MIB + 1) > 3 * MIB


def test_a_change_at_run_time_resets_only_some_options():
    before = Settings.parse("expandable_segments:True,max_split_size_mb:64")
    assert Settings.parse("", before) == Settings(expandable_segments=True)


def test_the_older_variable_wins_even_when_empty():
    assert settings_text({}) == ""
    assert settings_text({"PYTORCH_ALLOC_CONF": "new"}) == "new"
    assert settings_text({"PYTORCH_ALLOC_CONF": "new", "PYTORCH_CUDA_ALLOC_CONF": ""}) == ""


@pytest.mark.parametrize(
    ("requested", "size"), [(1, 512), (1200, 1536), (4800, 5120), (8 * MIB, 8 * MIB), (8 * MIB + 1, 10 * MIB)]
)
def test_rounding_to_quarters_of_a_doubling(requested, size):
    assert Settings.parse("roundup_power2_divisions:4").block_bytes(requested) == size
