"""Failures that are not worded by a framework's allocator, and what a traceback adds."""

import json

import pytest

FULL = (
    "CUDA out of memory. Tried to allocate 200.00 MiB. GPU 0 has a total capacity of 23.68 GiB of which 90.00 MiB is "
    "free. {}Of the allocated memory 23.00 GiB is allocated by PyTorch, and 99.00 MiB is reserved by PyTorch but"
)


def traceback(*frames):
    lines = [f'  File "{file}", line 7, in {name}' for file, name in [("/job/tune.py", "<module>"), *frames]]
    return "\n".join(["Traceback (most recent call last):", *lines, FULL.format("")])


@pytest.mark.parametrize(
    ("text", "kind", "code"),
    [
        ("Out of memory allocating 3,000,000 bytes (allocated so far: 9,000,000 bytes).", "unknown", "no-figures"),
        ("XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory allocating 3000000 bytes.", "unknown", "host-memory"),
        ("Free memory on device cuda:0 (4.5/23.5 GiB) on startup is less than desired", "other-process", "vllm-share"),
        ("ValueError: No available memory for the cache blocks.", "too-large", "vllm-cache"),
        ('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "/c10/CUDACachingAllocator.cpp":9', "unknown", "no-figures"),
        ("out of resource: shared memory, Required: 2, Hardware limit: 1", "unknown", "kernel-shared-memory"),
        ("It is possible that dataloader's workers are out of shared memory.", "unknown", "shared-memory"),
        ("slurmstepd: error: Detected 2 oom_kill events in StepId=1.0.", "unknown", "host-memory"),
        ("Unable to allocate 80.0 GiB for an array with shape (9, 9)", "unknown", "host-memory"),
    ],
)
def test_each_source_gets_its_own_fix(explain, text, kind, code):
    report = explain(text)
    assert (report.cause.kind, report.findings[0].code) == (kind, code)


def test_the_size_that_wsl_prints_for_an_unknown_one_is_passed_over(explain):
    report = explain(FULL.format("Including non-PyTorch memory, this process has 17179869184.00 GiB memory in use. "))
    assert sum(part.size_bytes for part in report.failure.parts) == report.failure.capacity_bytes


@pytest.mark.parametrize(
    ("frames", "stage"),
    [
        ([("/site-packages/torch/optim/adam.py", "_init_group")], "optimizer"),
        ([(r"C:\site-packages\torch\nn\modules\module.py", "convert")], "loading"),
        ([("/site-packages/torch/optim/adam.py", "step"), ("/job/model.py", "forward")], None),
    ],
)
def test_a_smaller_batch_is_advised_only_where_it_can_help(explain, frames, stage):
    report = explain(traceback(*frames))
    assert (report.failure.stage, "Halve the batch" in report.findings[0].fix) == (stage, stage is None)


def test_a_notebooks_traceback_gives_the_line(explain):
    failure = explain(f"File ~/job/model.py:41, in Net.forward(self, x)\n---> 41 x @ w\n{FULL.format('')}").failure
    assert (failure.file, failure.line, failure.script) == ("~/job/model.py", 41, None)


def test_the_next_command_names_the_script_and_a_card_of_that_size(cli, script):
    log = script(traceback(("/job/model.py", "forward")), "train.log")
    assert cli("oom", log).stdout.endswith("windtunnel run --gpu rtx-3090 --fit=--batch-size /job/tune.py\n")
    assert "run --gpu rtx-4090 /job/tune.py\n" in cli("oom", log, "--gpu", "4090").stdout


def test_readings_can_be_of_a_card_that_the_catalog_lacks(cli, script):
    card = script(json.dumps({"format": 1, "name": "My Card", "compute_capability": 8.6, "capacity_mib": 12288}), "c")
    words = ["--gpu-file", card, "--reading", "my card:8:3GiB", "--reading", "my-card:16:5GiB"]
    assert cli("oom", "--json", *words).json["forecasts"][0]["largest_batch_range"] == [38, 44]
