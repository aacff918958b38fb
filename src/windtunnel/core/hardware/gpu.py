"""What is known of one GPU."""

import msgspec

PRECISIONS = ("fp64", "fp64_tensor", "fp32", "tf32", "fp16", "bf16", "fp8", "int8", "fp4")

# Among the cards with a logged total, CUDA reports 97.9 to 99.4% of the advertised size in GiB, and 91 to 93% where
# ECC is kept in the same GDDR memory. An estimate leans low, since a wrong "fits" costs more than a wrong "narrow".
_USABLE_SHARE = 0.98
_USABLE_SHARE_WITH_ECC = 0.91


class Gpu(msgspec.Struct, frozen=True, kw_only=True):
    """A card, or a MIG slice of one. What no source gives is None."""

    id: str
    name: str
    """What `torch.cuda.get_device_name` returns."""
    compute_capability: tuple[int, int]
    sm_count: int | None = None
    tensor_core_count: int | None = None
    capacity_bytes: int
    """The total that CUDA reports, which is less than the advertised size."""
    capacity_is_measured: bool
    capacity_basis: str = ""
    """Where `capacity_bytes` comes from, or the rule that estimated it."""
    bandwidth_bytes_per_second: float | None = None
    tflops: dict[str, float | None] = {}
    """Dense rates by precision. A key is absent where the card lacks it, and None where no source gives the rate."""
    nvlink_bytes_per_second: float | None = None
    """Both directions together."""
    power_watts: float | None = None
    slice_of: str | None = None
    """For a MIG slice, the id of the whole card."""
    sources: tuple[str, ...] = ()
    note: str | None = None


class CalibratedGpu(Gpu, frozen=True, kw_only=True):
    """A card on which a job was measured."""

    time_scale: float
    """Measured over predicted time."""


class MigProfile(msgspec.Struct, frozen=True, kw_only=True):
    """One size of MIG instance that a card offers."""

    name: str
    profile_id: int | None
    compute_slices: int
    memory_slices: int
    max_instances: int
    starts: tuple[int, ...] | None
    """The memory slices at which an instance may begin. None where no listing from a real card was found."""
    sm_count: int | None
    listed_bytes: int | None
    """The memory that `nvidia-smi mig -lgip` lists."""
    oldest_driver: str | None = None
    """The first driver branch that offers it, where that came after the card."""
    sources: tuple[str, ...]


def estimate_capacity(memory_gb: float, *, ecc_in_memory: bool) -> tuple[int, str]:
    """The total that CUDA is likely to report for an advertised size, and the rule in words."""
    share = _USABLE_SHARE_WITH_ECC if ecc_in_memory else _USABLE_SHARE
    return int(memory_gb * share * 1024) * 2**20, f"estimated as {share:.0%} of {memory_gb:g} GiB"
