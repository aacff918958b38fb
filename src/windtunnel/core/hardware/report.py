"""The answers of `windtunnel gpus`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from windtunnel.core.errors import InputError
from windtunnel.core.hardware import mig
from windtunnel.core.hardware.catalog import all_gpus, find_gpu, mig_profiles, mig_slices, short_names
from windtunnel.core.hardware.gpu import Gpu, MigProfile, load_gpu_file
from windtunnel.core.results.common import Finding
from windtunnel.core.results.fix import Fix
from windtunnel.core.results.gpus import GpusReport, MigInstance, MigLayout, MigSlice


def describe_gpus(name: str | None, gpu_file: Path | None, *, with_mig: bool, layout: str | None) -> GpusReport:
    """The catalog or one GPU, with its MIG slices or the verdict on a layout where asked."""
    if name is not None and gpu_file:
        raise InputError("Give a GPU's name or --gpu-file, not both.")
    if with_mig or layout is not None:
        if name is None:
            raise InputError("--mig and --mig-layout need a card, as in `windtunnel gpus a100-80gb --mig`.")
        gpu = find_gpu(name)
        return _describe_mig(find_gpu(gpu.slice_of or gpu.id), layout)
    if gpu_file:
        return GpusReport(gpus=[load_gpu_file(gpu_file)], short_names={}, mig_cards=[])
    return _describe(all_gpus() if name is None else [find_gpu(name)])


def _describe(gpus: Sequence[Gpu]) -> GpusReport:
    ids = {gpu.id for gpu in gpus}
    return GpusReport(
        gpus=list(gpus),
        short_names={name: id_ for name, id_ in short_names().items() if id_ in ids},
        mig_cards=[gpu.id for gpu in gpus if mig_profiles(gpu)],
    )


def _describe_mig(card: Gpu, layout: str | None) -> GpusReport:
    profiles = mig_profiles(card)
    if not profiles:
        others = ", ".join(_describe(all_gpus()).mig_cards)
        raise InputError(f"The catalog has no MIG profiles for {card.id}. It has them for {others}.")
    slices = [MigSlice(profile=profile, gpu=gpu) for profile, gpu in zip(profiles, mig_slices(card), strict=True)]
    report = replace(_describe([card]), mig_slices=slices)
    if layout is None:
        return report
    wanted = sorted(mig.parse_layout(card, layout), key=lambda p: (p.memory_slices, p.compute_slices), reverse=True)
    if limit := mig.exceeded_limit(card, wanted):
        return replace(report, mig_layout=MigLayout(fits=False), findings=[_refusal(limit)])
    findings = [] if profiles[0].starts else [_placements_assumed(card)]
    starts = mig.place(wanted)
    if starts is None:
        rules = "; ".join(f"{p.name} at {', '.join(map(str, mig.allowed_starts(p)))}" for p in dict.fromkeys(wanted))
        findings.insert(0, _refusal(f"The instances overlap wherever they start ({rules})."))
    else:
        findings += _remarks(card, wanted)
    return replace(report, mig_layout=_layout(wanted, starts), findings=findings)


def _layout(wanted: Sequence[MigProfile], starts: list[int] | None) -> MigLayout:
    if starts is None:
        return MigLayout(fits=False)
    instances = [
        MigInstance(profile=profile.name, start=start, memory_slices=profile.memory_slices)
        for profile, start in zip(wanted, starts, strict=True)
    ]
    # Left to itself the driver places instances one at a time, and can block a later one.
    placed = ",".join(f"{instance.profile}:{instance.start}" for instance in instances)
    commands = ["sudo nvidia-smi -i 0 -mig 1", f"sudo nvidia-smi mig -i 0 -cgi {placed} -C", "nvidia-smi -L"]
    undo = ["sudo nvidia-smi mig -i 0 -dci", "sudo nvidia-smi mig -i 0 -dgi", "sudo nvidia-smi -i 0 -mig 0"]
    return MigLayout(fits=True, instances=instances, commands=commands, undo_commands=undo)


def _remarks(card: Gpu, wanted: Sequence[MigProfile]) -> Iterator[Finding]:
    for name, driver in {profile.name: profile.oldest_driver for profile in wanted}.items():
        if driver:
            yield Finding(code="mig-needs-driver", severity="info", message=f"{name} needs driver {driver} or newer.")
    if fuller := mig.with_more_compute(card, wanted):
        yield Finding(
            code="mig-compute-unused",
            severity="info",
            message="No memory is left for another instance, so some of the compute goes to nobody.",
            fix=Fix(f"{','.join(profile.name for profile in fuller)} uses more of it, with the same memory for each."),
        )


def _refusal(reason: str) -> Finding:
    fix = Fix("Drop an instance or take a smaller profile.")
    return Finding(code="mig-layout-impossible", severity="error", message=reason, fix=fix)


def _placements_assumed(card: Gpu) -> Finding:
    return Finding(
        code="mig-placements-assumed",
        severity="warning",
        message=f"No placement listing of a real {card.id} was found, so that of {mig.REFERENCE_CARD} is assumed.",
        fix=Fix("On the card, this lists the true placements:", "nvidia-smi mig -lgipp"),
    )
