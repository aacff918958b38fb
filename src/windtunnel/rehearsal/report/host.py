"""From a rehearsal to the host memory, shared memory and disk that the job needs."""

from collections import defaultdict

from windtunnel.core.results.run import Host, HostParts
from windtunnel.core.trace.entries import HostUse, Saved, TrainingState
from windtunnel.core.world import World
from windtunnel.rehearsal.attempt import Attempt


def assess_host(seen: Attempt, world: World) -> Host:
    uses = seen.all(HostUse)
    # The supervisor looks far more often, so it sees a passing peak, but only of memory that is really taken.
    really_taken = HostUse(seen.child.peak_host_bytes, 0, 0, 0, 0)
    peak = max([*uses, really_taken], key=sum)
    ranks = world.gpus_per_node
    saved, state = _largest_save_bytes(seen, world), max(seen.all(TrainingState), key=sum, default=None)
    unsaved = state if not saved and state and state.trained_bytes else None
    return Host(
        memory_bytes=ranks * sum(peak),
        running_memory_bytes=ranks * sum(uses[-1]) if uses and seen.steps.ends else None,
        shared_memory_bytes=ranks * max((use.shared_bytes for use in uses), default=0),
        ranks_per_machine=ranks,
        by_part=HostParts(**peak._asdict()),
        checkpoint_bytes=unsaved.trained_bytes + unsaved.optimizer_bytes if unsaved else saved or None,
        checkpoint_basis="state" if unsaved else "saved" if saved else None,
        frozen_weights_bytes=unsaved.frozen_bytes if unsaved else None,
    )


def _largest_save_bytes(seen: Attempt, world: World) -> int:
    """What is saved before the first step is most often data, and what is far below the weights' size a log."""
    saves: dict[int, dict[object, int]] = defaultdict(dict)
    for position, entry in enumerate(seen.trace):
        if type(entry) is Saved and (step := seen.steps.number_at(position)) > 1:
            saves[step][entry.file or position] = entry.size_bytes * (world.gpus if entry.is_shard else 1)
    largest = max((sum(files.values()) for files in saves.values()), default=0)
    trained = max((state.trained_bytes for state in seen.all(TrainingState)), default=0)
    return largest if trained and 4 * largest >= trained else 0
