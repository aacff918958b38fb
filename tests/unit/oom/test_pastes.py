"""However a log was saved, quoted or wrapped, it reads the same."""

import json
import textwrap
import tracemalloc
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from windtunnel.core.errors import InputError
from windtunnel.diagnose.oom import log
from windtunnel.diagnose.oom.log import all_wordings, find_failures

PYTORCH = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1024.00 MiB. GPU 0 has a total capacity of 23.65 "
    "GiB of which 211.50 MiB is free. Process 77 has 1.25 GiB memory in use. Including non-PyTorch memory, this "
    "process has 22.19 GiB memory in use. Of the allocated memory 15.75 GiB is allocated by PyTorch, and 5.94 GiB is "
    "reserved by PyTorch but unallocated."
)
TENSORFLOW = (
    "Allocator (GPU_0_bfc) ran out of memory trying to allocate 1.00GiB\n"
    "Limit:   15032385536\nInUse:   9663676416\nMaxInUse:   9663676416\n"
)
PREFIXES = [
    "",
    "> > ",
    "[rank3]: ",
    "12: ",
    "E   ",
    "2025-01-02T03:04:05.678Z ",
    "2025-01-02 03:04:05,678 ",
    "(Worker pid=123, ip=10.0.0.1) ERROR 04-01 23:46:56 [engine.py:160] ",
    "I0309 12:51:51.372677 140505975 run.py:247] ",
    "trainer-1  | ",
    "\x1b[0;31m",
    "\u2502 ",
]
reusing_files = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def read(text):
    return list(find_failures(text.split("\n")))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: f"caf\xe9 \u2013 it died:\n```\n{text}\n```\nany idea?".encode("cp1252"),
        lambda text: text.replace(" ", "\xa0"),
        lambda text: text.upper(),
        lambda text: text.replace(" ", "\x1b[0m \x1b[1;36m"),
        lambda text: json.dumps({"traceback": ["\x1b[0;31m" + text.replace(" to ", "\x1b[0m to\n")]}),
        lambda text: text.replace("23.65 GiB", "**23.65 GiB**").replace("15.75 GiB", "`15.75 GiB`"),
        lambda text: text.replace("23.65", "23,65").replace("1024.00", "1,024.00").replace("1.00G", "1,00G"),
        lambda text: " 10%|#   | 1/10\r 20%|##  | 2/10" + text,
        lambda text: "x" * 65_500 + text,
    ],
)
@pytest.mark.parametrize("text", [PYTORCH, TENSORFLOW])
def test_ways_of_saving(explain, text, save):
    assert explain(save(text)) == explain(text)


@pytest.mark.parametrize("prefix", PREFIXES)
def test_a_prefix_on_each_line_however_the_lines_are_wrapped(prefix):
    assert read(textwrap.indent(TENSORFLOW, prefix)) == read(TENSORFLOW)
    for width in range(20, 130, 3):
        at_words = textwrap.wrap(PYTORCH, width)
        anywhere = [PYTORCH[at : at + width] for at in range(0, len(PYTORCH), width)]
        for lines in (at_words, anywhere):
            assert read("\n".join(prefix + line for line in lines)) == read(PYTORCH), lines


@given(st.integers(1, 400), st.integers(0, 40))
def test_where_the_blocks_end_makes_no_difference(block_characters, filler_lines):
    text = "step 1 loss 2.5\n" * filler_lines + textwrap.fill(PYTORCH, 30) + "\n" + TENSORFLOW
    expected = read(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(log, "_BLOCK_CHARACTERS", block_characters)
        assert read(text) == expected
    assert len(expected) == 2


@reusing_files
@given(st.lists(st.sampled_from([*(each.anchor for each in all_wordings()), "0", "7", "9" * 20, "0 bytes", "1.5GiB"])))
def test_any_jumble_of_phrases_is_explained_or_refused(explain, words):
    with suppress(InputError):
        assert explain(" ".join(words)).findings[0].fix


@reusing_files
@given(st.lists(st.sampled_from([0, 1, 2**20, 2**30, 5 * 2**30, 2**35, 2**63]), min_size=7, max_size=7))
def test_any_figures_give_a_cause_and_no_negative_part(explain, sizes):
    for template in (
        "CUDA out of memory. Tried to allocate {} bytes. GPU 0 has a total capacity of {} bytes of which {} bytes is "
        "free. Process 1 has {} bytes memory in use. {} bytes allowed; Of the allocated memory {} bytes is allocated "
        "by PyTorch, and {} bytes is reserved by PyTorch but unallocated.",
        "totalMemory: {}B freeMemory: {}B Allocator (GPU_0_bfc) ran out of memory trying to allocate {}B "
        "total_region_allocated_bytes_: {} memory_limit_: {} available InUse: {} MaxInUse total allocation: {}B",
    ):
        report = explain(template.format(*sizes))
        assert report.cause.summary
        assert all(part.size_bytes > 0 for part in report.failure.parts)


@pytest.mark.parametrize("line", ["step 10 loss 2.5 memory: 1234 MiB\n", "0" * 99, " " * 99, PYTORCH + "\n"])
def test_a_longer_log_takes_no_more_memory(line):
    def peak(characters):
        tracemalloc.start()
        try:
            for _ in find_failures(line for _ in range(characters // len(line))):
                pass
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(900_000) < 1.3 * peak(300_000)
