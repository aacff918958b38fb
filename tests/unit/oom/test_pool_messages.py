"""The wordings of TensorFlow and JAX, with made-up figures."""

import pytest

from windtunnel.core.hardware import find_gpu

GIB = 2**30
LOG = "2024-05-06 07:08:09.101112: I tensorflow/core/common_runtime/bfc_allocator.cc:1103] "
JAX = "JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1073741824 bytes.\n"
TENSOR = "ResourceExhaustedError: OOM when allocating tensor with shape[64,2048,2048] and type float on /device:GPU:0\n"


def created(mib, device=0, name="Tesla T4"):
    return (
        f"{LOG}Created device /job:localhost/replica:0/task:0/device:GPU:{device} with {mib} MB memory:  -> device: "
        f"{device}, name: {name}, pci bus id: 0000:00:04.0, compute capability: 7.5\n"
    )


def ran_out(size="1.00GiB", allocator="GPU_0_bfc"):
    return (
        f"{LOG}Allocator ({allocator}) ran out of memory trying to allocate {size} (rounded to 1)requested by op Mul\n"
    )


def dump(in_use, limit=14, region=None):
    in_use, region, limit = int(in_use * GIB), int((region or limit) * GIB), limit * GIB
    chunks = f"{LOG}InUse at 7f0000000 of size 512 next 95\n" * 50
    return (
        f"{chunks}{LOG}Sum Total of in-use chunks: {in_use / GIB:.2f}GiB\n"
        f"{LOG}total_region_allocated_bytes_: {region} memory_limit_: {limit} available bytes: {limit - region}\n"
        f"{LOG}Stats: \nLimit:    {limit}\nInUse:    {in_use}\nMaxInUse:    {limit}\nNumAllocs:   930\n"
    )


def program(size):
    return f"{JAX}BufferAssignment stats:\n  parameter allocation: 1.00MiB\n  total allocation: {size}\n"


@pytest.mark.parametrize(
    ("text", "framework", "kind"),
    [
        (created(14336) + ran_out() + dump(13.5) + TENSOR, "tensorflow", "too-large"),
        (ran_out() + dump(9) + TENSOR, "tensorflow", "fragmentation"),
        (ran_out("20.00GiB") + dump(1), "tensorflow", "single-huge-allocation"),
        (ran_out() + dump(3.5, region=4), "tensorflow", "other-process"),
        (created(300) + ran_out(), "tensorflow", "other-process"),
        (created(300, name="Some Board") + ran_out("20.00MiB"), "tensorflow", "too-large"),
        (created(14336) + created(300, 1) + ran_out(), "tensorflow", "too-large"),
        (created(14336) + created(300, 1) + ran_out(allocator="GPU_1_bfc"), "tensorflow", "other-process"),
        (
            f"{LOG}Found device 0 with properties:\ntotalMemory: 11.00GiB freeMemory: 150.00MiB\n"
            f"{LOG}failed to allocate 150.00M (157286400 bytes) from device: CUDA_ERROR_OUT_OF_MEMORY",
            "tensorflow",
            "other-process",
        ),
        (f"{LOG}{'*' * 60}{'x' * 38}__\n{TENSOR}", "tensorflow", "too-large"),
        (TENSOR, "tensorflow", "unknown"),
        ("jaxlib 0.4.30\n" + TENSOR, "tensorflow", "unknown"),
        (TENSOR.replace("[64,", "[64000,"), "tensorflow", "single-huge-allocation"),
        (dump(13.9), "tensorflow", "too-large"),
        (JAX, "jax", "unknown"),
        (ran_out() + dump(9) + JAX, "jax", "fragmentation"),
        (program("30.00GiB"), "jax", "too-large"),
        (program("1.10GiB"), "jax", "unknown"),
        (
            "Can't reduce memory use below 9.00GiB by rematerialization; only reduced to 30.00GiB\n" + JAX,
            "jax",
            "too-large",
        ),
        (
            "RESOURCE_EXHAUSTED: Failed to allocate request for 2.00GiB (2147483648B) on device ordinal 0",
            "jax",
            "unknown",
        ),
        ("Ran out of memory in memory space hbm. Used 20.10G of 15.48G hbm.", "jax", "too-large"),
    ],
)
def test_causes(explain, text, framework, kind):
    report = explain(text)
    assert (report.failure.framework, report.cause.kind, report.failure_count) == (framework, kind, 1)
    assert "torch" not in report.findings[0].fix.lower()


def test_the_parts_of_one_report_are_put_together(explain):
    failure = explain(created(14336) + ran_out() + dump(9) + TENSOR).failure
    assert (failure.requested_bytes, failure.limit_bytes) == (GIB, 14 * GIB)
    assert failure.capacity_bytes == find_gpu("t4").capacity_bytes == sum(part.size_bytes for part in failure.parts)
    assert [(part.name, part.size_bytes) for part in failure.parts[:2]] == [("tensors", 9 * GIB), ("idle", 5 * GIB)]


def test_a_warning_is_no_failure_and_does_not_hide_one(explain):
    warning = ran_out().replace("requested by op Mul", ". The caller indicates that this is not a failure, but")
    alone = explain(warning)
    assert (alone.failure_count, alone.findings[0].code, alone.findings[0].severity) == (0, "not-a-failure", "info")
    assert explain(warning + TENSOR).findings[0].severity == "error"
    assert explain(ran_out() + dump(9) + warning).cause.kind == "fragmentation"


@pytest.mark.parametrize("text", [ran_out(allocator="gpu_host_bfc") + dump(13.9), TENSOR.strip() + " by allocator cpu"])
def test_the_hosts_memory_is_not_taken_for_the_cards(explain, text):
    assert [finding.code for finding in explain(text).findings] == ["host-memory"]


def test_a_count_cut_short_is_not_read_as_a_small_one(explain):
    assert explain(ran_out() + "Limit: 15032385536\nInUse: 1490").cause.kind != "fragmentation"


def test_a_named_card_settles_what_the_text_cannot(explain):
    assert explain(JAX.replace("1073741824", str(20 * GIB)), find_gpu("t4")).cause.kind == "single-huge-allocation"
    assert explain(program("30.00GiB"), find_gpu("t4")).cause.certain
    assert explain(program("30.00GiB"), find_gpu("h100")).cause.kind == "unknown"
