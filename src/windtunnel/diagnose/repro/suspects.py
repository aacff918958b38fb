"""Which sources to pin first, by what the runs show."""

from windtunnel.diagnose.repro.catalog import SOURCES
from windtunnel.diagnose.repro.hash_seeds import user_fixed_hash_seed
from windtunnel.diagnose.repro.parting import Parting
from windtunnel.diagnose.repro.records import Run, Sighting
from windtunnel.diagnose.repro.runner import Pin

# A library may use these out of our sight.
_ALWAYS_POSSIBLE = ("strings", "numpy-global", "python-global", "torch-global", "addresses", "kernel")
_BY_ROLE = {"empty": ("empty",), "random": ("torch-reseed", "torch-global", "clock", "entropy", "process-id")}
_DISTANCE = {"nothing": 0, "library": 0, "import": 1}
_ORDER = list(SOURCES)


def sightings_before(parting: Parting, *runs: Run) -> list[Sighting]:
    """One for each source and line, in order of first use."""
    found: dict[tuple[object, ...], Sighting] = {}
    for sighting in (sighting for run in runs for sighting in run.sightings):
        if sighting.process != parting.process or sighting.position <= parting.position:
            found.setdefault(sighting[:3], sighting)
    return list(found.values())


def rank_suspects(parting: Parting, first: Run, second: Run) -> list[Pin]:
    pointed_at = _BY_ROLE.get(parting.site.role, ()) if parting.site else ()
    if parting.reaches == "steps" or not parting.is_computed:
        pointed_at = ("clock",)

    def rank(sighting: Sighting) -> tuple[object, ...]:
        return sighting.what not in pointed_at, _DISTANCE[sighting.through], _ORDER.index(sighting.what)

    latest_first = sightings_before(parting, second, first)[::-1]
    pins = [Pin("kernel")] if parting.has_same_inputs else []
    for sighting in sorted(latest_first, key=rank):
        if scope := SOURCES[sighting.what].scope:
            pins.append(Pin(*sighting[:3]) if scope == "line" else Pin(sighting.what))
    pins += [*map(Pin, _ALWAYS_POSSIBLE), *([Pin("cpu-threads")] if parting.has_same_inputs else [])]
    return [pin for pin in dict.fromkeys(pins) if not (pin.what == "strings" and user_fixed_hash_seed())]
