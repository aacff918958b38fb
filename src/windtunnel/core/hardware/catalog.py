"""The tables under `data`, as cards and MIG slices. docs/gpus.md describes their columns."""

from functools import cache

from windtunnel.core.hardware.gpu import PRECISIONS, Gpu, MigProfile, estimate_capacity
from windtunnel.core.hardware.tables import Row, read_table

_LACKED = "-"
# The listed slices fall short of their share of the memory by 0 to 1% of the whole card.
_SLICE_OVERHEAD_SHARE = 0.005


def all_gpus() -> tuple[Gpu, ...]:
    """Every whole card, oldest architecture first. `mig_slices` gives the slices of one."""
    return tuple(_card(row) for row in _cards().values())


def short_names() -> dict[str, str]:
    """The id that each short name stands for. A released short name never changes its meaning."""
    return {name: row["id"] for row in _cards().values() for name in row["short_names"].split()}


def mig_profiles(card: Gpu) -> tuple[MigProfile, ...]:
    """The card's MIG profiles, smallest first. Empty where it has no MIG, or we have no table for it."""
    table = _cards().get(card.id, {}).get("mig_table")
    return tuple(_profile(row) for row in read_table("mig_profiles") if row["table"] == table)


def mig_slices(card: Gpu) -> tuple[Gpu, ...]:
    """Each of the card's MIG profiles as a GPU of its own, smallest first."""
    profiles = mig_profiles(card)
    return tuple(_slice(card, profile, whole=profiles[-1]) for profile in profiles)


def _card(row: Row) -> Gpu:
    major, minor = row["compute_capability"].split(".")
    capacity_bytes, capacity_basis = _capacity(row)
    return Gpu(
        id=row["id"],
        name=row["name"],
        compute_capability=(int(major), int(minor)),
        sm_count=_count(row["sm_count"]),
        tensor_core_count=_count(row["tensor_cores"]),
        capacity_bytes=capacity_bytes,
        capacity_is_measured=bool(row["reported_bytes"]),
        capacity_basis=capacity_basis,
        bandwidth_bytes_per_second=_number(row["bandwidth_gb_per_second"], 1e9),
        tflops={precision: _number(row[precision]) for precision in PRECISIONS if row[precision] != _LACKED},
        nvlink_bytes_per_second=_number(row["nvlink_gb_per_second"], 1e9),
        power_watts=_number(row["power_watts"]),
        sources=_sources(row),
        note=row["note"] or None,
    )


def _capacity(row: Row) -> tuple[int, str]:
    if row["reported_bytes"]:
        return int(row["reported_bytes"]), "as CUDA reports it in public logs"
    if twin := row["same_memory_as"]:
        return int(_cards()[twin]["reported_bytes"]), f"estimated from {twin}, which has the same chip and memory"
    return estimate_capacity(float(row["memory_gb"]), ecc_in_memory=bool(row["ecc_in_memory"]))


def _profile(row: Row) -> MigProfile:
    return MigProfile(
        name=row["profile"],
        profile_id=_count(row["profile_id"]),
        compute_slices=int(row["compute_slices"]),
        memory_slices=int(row["memory_slices"]),
        max_instances=int(row["max_instances"]),
        starts=tuple(map(int, row["starts"].split())) or None,
        sm_count=_count(row["sm_count"]),
        listed_bytes=int(float(row["memory_gib"]) * 2**30) if row["memory_gib"] else None,
        oldest_driver=row["oldest_driver"] or None,
        sources=_sources(row),
    )


def _slice(card: Gpu, profile: MigProfile, whole: MigProfile) -> Gpu:
    memory_share = profile.memory_slices / whole.memory_slices
    compute_share = profile.compute_slices / whole.compute_slices
    if profile.sm_count and card.sm_count:
        compute_share = profile.sm_count / card.sm_count
    estimated_bytes = int(card.capacity_bytes * (memory_share - _SLICE_OVERHEAD_SHARE)) // 2**20 * 2**20
    estimate_rule = f"estimated as its share of the card, less {_SLICE_OVERHEAD_SHARE:.1%} of the card"
    return Gpu(
        id=f"{card.id}:{profile.name}",
        name=f"{card.name} MIG {profile.name}",
        compute_capability=card.compute_capability,
        sm_count=profile.sm_count,
        capacity_bytes=profile.listed_bytes or estimated_bytes,
        capacity_is_measured=profile.listed_bytes is not None,
        capacity_basis="as nvidia-smi lists it in public logs" if profile.listed_bytes else estimate_rule,
        bandwidth_bytes_per_second=card.bandwidth_bytes_per_second and card.bandwidth_bytes_per_second * memory_share,
        tflops={precision: rate and round(rate * compute_share, 2) for precision, rate in card.tflops.items()},
        slice_of=card.id,
        sources=tuple(dict.fromkeys(profile.sources + card.sources)),
        note="Rates are the card's times the slice's share of the compute, and bandwidth by its share of the memory.",
    )


def _count(cell: str) -> int | None:
    return int(cell) if cell else None


def _number(cell: str, unit: float = 1.0) -> float | None:
    return float(cell) * unit if cell else None


def _sources(row: Row) -> tuple[str, ...]:
    citations = {source["key"]: source["source"] for source in read_table("sources")}
    return tuple(citations[key] for key in row["sources"].split())


@cache
def _cards() -> dict[str, Row]:
    return {row["id"]: row for row in read_table("gpus")}
