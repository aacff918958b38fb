"""What could differ and happened not to, and what else limits the answer."""

import linecache
import math
from collections.abc import Iterator

from windtunnel.analysis.advice.nondeterministic import is_risky_by_name
from windtunnel.core.results.common import Finding
from windtunnel.core.results.fix import Fix
from windtunnel.diagnose.repro.catalog import SOURCES
from windtunnel.diagnose.repro.hash_seeds import user_fixed_hash_seed
from windtunnel.diagnose.repro.records import Run, Sighting
from windtunnel.diagnose.repro.runner import Pin

_MOST_WARNINGS_PER_SOURCE = 3


def open_risks(run: Run, pins: frozenset[Pin]) -> list[Sighting]:
    """Sources that were free to differ in this run."""
    held = {pin.what for pin in pins if pin.file is None} | ({"strings"} if user_fixed_hash_seed() else set())
    found: dict[tuple[object, ...], Sighting] = {}
    for sighting in (*run.sightings, *_cuda_kernels(run)):
        is_open = sighting.what not in held and Pin(*sighting[:3]) not in pins
        if is_open and SOURCES[sighting.what].is_risk and sighting.file and sighting.through != "import":
            # One seed mends every draw from a global generator.
            found.setdefault(sighting[:1] if sighting.what.endswith("-global") else sighting[:3], sighting)
    return list(found.values())


def _cuda_kernels(run: Run) -> Iterator[Sighting]:
    setup = run.setup
    if "gpu" not in setup:
        return
    for site in run.sites:
        name = site.operator.removeprefix("aten.").removesuffix("_")
        is_tamed = setup["deterministic_algorithms"] == "True" or (
            name == "convolution_backward" and setup.get("cudnn_deterministic") == "True"
        )
        is_tuned = name == "convolution" and setup.get("cudnn_benchmark") == "True"
        if site.device == "cuda" and (is_tuned or (is_risky_by_name(name) and not is_tamed)):
            yield Sighting("kernel", site.file, site.line)


def warn_of_risks(run: Run, pins: frozenset[Pin]) -> Iterator[Finding]:
    """For a run that agreed with another."""
    risks = open_risks(run, pins)
    for what, source in SOURCES.items():
        for risk in [risk for risk in risks if risk.what == what][:_MOST_WARNINGS_PER_SOURCE]:
            message = f"{source.message} It made no difference in these runs."
            yield Finding(
                code="could-differ",
                severity="warning",
                message=message,
                fix=Fix(code=source.fix),
                file=risk.file,
                line=risk.line,
            )
    listings = {(seen.file, seen.line) for seen in run.sightings if seen.what == "listing"}
    for file, line in sorted(listings)[:_MOST_WARNINGS_PER_SOURCE]:
        if file and line and not any("sort" in linecache.getline(file, near) for near in range(line - 1, line + 3)):
            source = SOURCES["listing"]
            yield Finding(
                code="listing-order",
                severity="info",
                message=source.message,
                fix=Fix(code=source.fix),
                file=file,
                line=line,
            )


def note_limits(run: Run) -> Iterator[Finding]:
    if run.notes["compile"]:
        message = "torch.compile was off in these runs, since compiled kernels cannot be watched. They may add noise."
        yield Finding(code="not-compiled", severity="warning", message=message)
    if run.notes["other-thread"]:
        message = "The script trains on another thread than its first, where only the losses can be compared."
        yield Finding(
            code="other-thread", severity="warning", message=message, fix=Fix(code="# train on the main thread")
        )
    if run.was_cut and run.step_kind == "forward":
        message = "The runs were stopped before any training. If that comes later, it has not been compared."
        yield Finding(code="training-not-reached", severity="warning", message=message, fix=Fix("--steps all"))
    steps = run.steps()
    if steps and not all(map(math.isfinite, steps[-1]["losses"])):
        message = "The last loss is not finite. Runs can agree on NaN while all else differs."
        yield Finding(code="loss-not-finite", severity="warning", message=message)
    for note in {note["operator"]: note for note in run.notes["refusal"]}.values():
        yield Finding(
            code="no-deterministic-kernel",
            severity="warning",
            message=f"{note['operator']} has no deterministic form here, and raises unless warn_only=True is given.",
            file=note["file"],
            line=note["line"],
        )
