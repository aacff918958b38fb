"""PyTorch's wordings, with made-up figures."""

import pytest

GIB = 2**30
SPLIT_HINT = " If reserved memory is >> allocated memory try setting max_split_size_mb to avoid fragmentation."


def old(request=1, capacity=24, allocated=22.5, free=0.2, cache="22.80 GiB reserved in total by PyTorch", allowed=""):
    return (
        f"RuntimeError: CUDA out of memory. Tried to allocate {request:.2f} GiB (GPU 1; {capacity:.2f} GiB total "
        f"capacity; {allocated:.2f} GiB already allocated; {free:.2f} GiB free; {allowed}{cache})"
    )


def new(request=1, capacity=24, allocated=22.5, free=0.2, idle=0.3, between=""):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {request:.2f} GiB. GPU 1 has a total capacity "
        f"of {capacity:.2f} GiB of which {free:.2f} GiB is free. {between}Of the allocated memory {allocated:.2f} GiB "
        f"is allocated by PyTorch, and {idle:.2f} GiB is reserved by PyTorch but unallocated."
    )


def pooled(allocated, free):
    return (
        "torch.OutOfMemoryError: Allocation on device 1 would exceed allowed memory. (out of memory)\n"
        f"Currently allocated     : {allocated} GiB\nRequested               : 1.00 GiB\n"
        f"Device limit            : 24.00 GiB\nFree (according to CUDA): {free}\n"
        "PyTorch limit (set by user-supplied memory fraction)\n                        : 17179869184.00 GiB"
    )


def listed(*gibs, own=None):
    others = "".join(f"Process {4000 + index} has {gib:.2f} GiB memory in use. " for index, gib in enumerate(gibs))
    return others + (f"Including non-PyTorch memory, this process has {own:.2f} GiB memory in use. " if own else "")


def parts(report):
    return {part.name: round(part.size_bytes / GIB, 2) for part in report.failure.parts}


def codes(report):
    return [finding.code for finding in report.findings]


@pytest.mark.parametrize(
    ("text", "versions"),
    [
        (old(cache="307.20 MiB cached"), "1.0 to 1.3"),
        (old(), "1.4 to 2.0"),
        (old() + SPLIT_HINT, "1.10 to 2.0"),
        (new().replace("capacity", "capacty") + SPLIT_HINT, "2.1"),
        (new(), "2.2 or newer"),
        (new().replace("CUDA", "HIP"), "2.2 or newer"),
        (new()[new().index("Tried") :], "2.2 or newer"),
    ],
)
def test_each_wording_gives_the_same_account(explain, text, versions):
    report = explain(text)
    assert parts(report) == {"tensors": 22.5, "idle": 0.3, "outside": 1.0, "free": 0.2}
    assert (report.failure.versions, report.failure.device, report.failure.requested_bytes) == (versions, 1, GIB)
    assert (report.cause.kind, report.failure.limit_bytes, report.failure_count) == ("too-large", None, 1)


@pytest.mark.parametrize(
    ("text", "kind", "expected_codes"),
    [
        (new(request=0.02, allocated=23.2, free=0.01), "too-large", ["too-large"]),
        (new(allocated=17, idle=6), "fragmentation", ["fragmentation"]),
        (new(request=12, allocated=13, idle=9, free=1), "too-large", ["too-large"]),
        (new(request=0.5, allocated=22.4, idle=0.9), "too-large", ["too-large", "some-fragmentation"]),
        (new(allocated=3), "other-process", ["other-process"]),
        (new(allocated=3, between=listed(20, own=3.8)), "other-process", ["other-process"]),
        (new(allocated=21, between=listed(2, own=21.8)), "too-large", ["too-large", "shared-card"]),
        (new(allocated=3, between=listed(own=23.8)), "unknown", ["other-library"]),
        (new(request=30, allocated=1, free=22), "single-huge-allocation", ["single-huge-allocation"]),
        (new(request=19, allocated=2, idle=2, free=18), "single-huge-allocation", ["single-huge-allocation"]),
        (new(request=14, allocated=12, free=11), "too-large", ["too-large"]),
        (new(allocated=3, free=19), "unknown", ["refused-while-free"]),
        (new(allocated=30, free=0), "too-large", ["too-large", "spilled-to-host"]),
        (new(allocated=5.5, free=17, between="6.00 GiB allowed; "), "too-large", ["too-large", "memory-fraction"]),
        (new(8, allocated=1, free=22, between="6.00 GiB allowed; "), "too-large", ["too-large", "memory-fraction"]),
        (pooled(22.8, "0 bytes"), "too-large", ["too-large"]),
        (pooled(4.5, "3.00 MiB"), "other-process", ["other-process"]),
        ("CUDA out of memory. Tried to allocate more than 1EB memory.", "single-huge-allocation", None),
        ("CUDA out of memory. Tried to allocate 200.00 GiB", "single-huge-allocation", None),
        ("CUDA out of memory. Tried to allocate 2.00 GiB. GPU", "unknown", ["no-figures"]),
        ("RuntimeError: CUDA error: out of memory", "unknown", ["no-figures"]),
        ("RuntimeError: cuda runtime error (2) : out of memory at THCStorage.cu:58", "unknown", ["no-figures"]),
        ("CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "unknown", ["no-figures"]),
        ("DefaultCPUAllocator: not enough memory: you tried to allocate 9000000 bytes.", "unknown", ["host-memory"]),
        (
            "memory allocation failed with OOM on device 0 while trying to allocate 2048 bytes (free: 5, total: 99).",
            "unknown",
            ["not-a-failure"],
        ),
        (
            "MPS backend out of memory (MPS allocated: 5.00 GB, other allocations: 1.70 GB, max allowed: 6.80 GB). "
            "Tried to allocate 256.00 MB on private pool.",
            "too-large",
            ["too-large"],
        ),
    ],
)
def test_causes(explain, text, kind, expected_codes):
    report = explain(text)
    assert (report.cause.kind, codes(report)) == (kind, expected_codes or [kind])
    assert all(finding.fix for finding in report.findings)


@pytest.mark.parametrize(
    ("allocated", "processes", "others"), [(23, [23.8], None), (3, [20, 3.8], 20), (3, [20], 20), (13, [10, 13.8], 10)]
)
def test_in_a_container_the_job_is_told_from_the_other_listed_processes(explain, allocated, processes, others):
    report = explain(new(allocated=allocated, between=listed(*processes)))
    assert parts(report).get("other-processes") == others
    assert report.cause.kind == ("other-process" if others else "too-large")


@pytest.mark.parametrize(
    ("text", "wanted", "unwanted"),
    [
        (old(allocated=16, cache="6.80 GiB cached"), "fixed shapes", "ALLOC_CONF"),
        (old(allocated=16) + SPLIT_HINT, "PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb", "expandable_segments:True"),
        (new(allocated=17, idle=6), "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True", "HIP"),
        (new(allocated=17, idle=6) + " try setting PYTORCH_ALLOC_CONF=", "PYTORCH_ALLOC_CONF=expandable", "CUDA_ALLOC"),
        (new(allocated=17, idle=6).replace("CUDA", "HIP"), "PYTORCH_HIP_ALLOC_CONF", "CUDA_ALLOC"),
        ('File "C:\\new\\a.py", line 3\n' + new(allocated=17, idle=6), "Windows lacks", "expandable_segments:True"),
        (new(allocated=3).replace("CUDA", "HIP"), "rocm-smi", "nvidia-smi"),
        (new(), "Halve the batch", "ALLOC_CONF"),
    ],
)
def test_the_fix_fits_the_cause_and_the_release(explain, text, wanted, unwanted):
    fix = explain(text).findings[0].fix
    assert wanted in fix
    assert unwanted not in fix


def test_the_failure_is_placed_at_the_users_innermost_line(explain):
    frames = [("/a/train.py", 90), ("/a/my model.py", 12), ("/env/lib/python3.11/site-packages/torch/nn/x.py", 5)]
    traceback = "Traceback (most recent call last):\n" + "".join(f'  File "{f}", line {n}, in f\n' for f, n in frames)
    report = explain(traceback + new())
    assert (report.findings[0].file, report.findings[0].line) == ("/a/my model.py", 12)
    assert explain(traceback + "ValueError\n" + "step done\n" * 100 + new()).failure.file is None


def test_of_several_failures_the_last_with_figures_is_explained(explain):
    report = explain(
        "\n".join([new(allocated=17, idle=6), new(), new()[:90], "RuntimeError: CUDA error: out of memory"])
    )
    assert (report.cause.kind, report.failure_count) == ("too-large", 4)
    assert codes(report) == ["too-large", "several-causes"]


@pytest.mark.parametrize("text", [new(), old(), new(allocated=3, between=listed(20, own=3.8)), pooled(22.8, "0 bytes")])
def test_a_message_cut_short_never_gives_another_cause(explain, text):
    whole = explain(text).cause.kind
    assert {explain(text[:end]).cause.kind for end in range(50, len(text))} == {whole, "unknown"}


def test_a_figure_that_may_have_lost_its_first_digits_is_not_used(explain):
    assert explain(old()[old().index("4.00 GiB total") :]).failure.capacity_bytes is None


def test_a_later_quotation_of_part_of_the_message_does_not_displace_it(explain):
    assert explain(f"{old()}\nYou have {old()[old().index('GPU 1') :]}").failure.requested_bytes == GIB
