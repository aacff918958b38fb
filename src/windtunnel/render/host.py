"""What the rented machine needs besides its GPUs, in a line or two."""

from msgspec.structs import asdict

from windtunnel.core.results.host import Host
from windtunnel.core.units.numbers import format_bytes

_DOCKERS_SHARED_BYTES = 64 << 20
_PARTS = {
    "process_bytes": "Python and data",
    "weights_bytes": "weights and offloaded state",
    "pinned_bytes": "pinned",
    "workers_bytes": "loader workers",
    "shared_bytes": "shared",
}


def describe_host(host: Host, *, detail: bool = False) -> str:
    facts = [f"over {_about(host.memory_bytes)} of RAM" + (" a machine" if host.ranks_per_machine > 1 else "")]
    if host.running_memory_bytes and host.memory_bytes > 1.5 * host.running_memory_bytes:
        facts[0] += f" ({_about(host.running_memory_bytes)} once started)"
    if host.checkpoint_bytes:
        facts.append(f"{_about(host.checkpoint_bytes)} of disk a checkpoint")
    lines = [", ".join(facts)]
    if host.shared_memory_bytes > _DOCKERS_SHARED_BYTES:
        size_gib = 2 * host.shared_memory_bytes // (1 << 30) + 1
        lines.append(f"{_about(host.shared_memory_bytes)} of it shared: give Docker --shm-size={size_gib}g")
    return "\n".join([*lines, *(_details(host) if detail else ())])


def _details(host: Host) -> list[str]:
    parts = ", ".join(f"{_about(size)} {_PARTS[name]}" for name, size in asdict(host.by_part).items() if size)
    lines = [f"at the peak{' of each rank' * (host.ranks_per_machine > 1)}: {parts}; CUDA's libraries add to that"]
    if host.checkpoint_basis == "state":
        frozen = (
            f", without {_about(host.frozen_weights_bytes)} that is not trained" if host.frozen_weights_bytes else ""
        )
        lines.append(f"no save was seen, so a checkpoint is the trained weights and the optimizer's state{frozen}")
    return lines


def _about(size_bytes: int) -> str:
    number, _, unit = format_bytes(size_bytes).partition(" ")
    return f"{float(f'{float(number):.2g}'):g} {unit}"
