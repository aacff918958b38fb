"""The sources of difference that we know: what to call each, how it is pinned, and how the user mends it.

The keys are the names that `child/probes/repro` reports. They stand in the order in which they are suspected.
"""

from dataclasses import dataclass
from typing import Literal

from windtunnel.core.results.repro import CauseKind


@dataclass(frozen=True)
class Source:
    kind: CauseKind
    scope: Literal["line", "everywhere"] | None
    """Where it is pinned. None if it cannot be."""
    pinned: str
    """Completes "With ..., the runs agree"."""
    message: str
    fix: str
    is_risk: bool = False
    """Whether it earns a warning when the runs agree."""
    is_replayed: bool = False
    """Whether pinning it gives the main process just what the first run had by chance."""


_ORDERED_WORK = "results = list(pool.map(work, items))  # keeps the order; give each task its own seeded generator"

EXTERNAL_SOURCES = {"program": "Another program's output is read", "network": "Data comes from the network"}
SOURCES = {
    "torch-reseed": Source(
        "unseeded-torch",
        "line",
        "that seed fixed",
        "`seed()` does not report a torch generator's seed. It replaces it with a random one.",
        "torch.initial_seed()  # reads the seed; torch.manual_seed(0) sets it",
        is_risk=True,
        is_replayed=True,
    ),
    "numpy-generator": Source(
        "unseeded-numpy",
        "line",
        "that NumPy generator seeded",
        "A NumPy generator is made or reseeded here without a seed. `np.random.seed(0)` elsewhere does not reach it.",
        "rng = np.random.default_rng(0)  # in a Dataset: default_rng([torch.initial_seed() % 2**32, index])",
        is_risk=True,
        is_replayed=True,
    ),
    "python-generator": Source(
        "unseeded-python",
        "line",
        "that Python generator seeded",
        "A Python generator is made or reseeded here without a seed. `random.seed(0)` elsewhere does not reach it.",
        "rng = random.Random(0)",
        is_risk=True,
        is_replayed=True,
    ),
    "numpy-global": Source(
        "unseeded-numpy",
        "everywhere",
        "NumPy seeded",
        "This draws from NumPy's global generator, which has not been seeded.",
        "np.random.seed(0)  # before the first draw",
        is_risk=True,
        is_replayed=True,
    ),
    "python-global": Source(
        "unseeded-python",
        "everywhere",
        "Python's `random` seeded",
        "This draws from Python's `random`, which has not been seeded in this process.",
        "random.seed(0)  # before the first draw; a forked Pool worker needs its own",
        is_risk=True,
        is_replayed=True,
    ),
    "torch-global": Source(
        "unseeded-torch",
        "everywhere",
        "torch seeded",
        "This draws from torch's generator before `torch.manual_seed` has been called.",
        "torch.manual_seed(0)  # before the model and the data are made",
        is_risk=True,
        is_replayed=True,
    ),
    "unordered-loader": Source(
        "thread-order",
        "line",
        "the loader in order",
        "This loader hands over batches in whatever order its workers finish them.",
        "DataLoader(..., in_order=True)",
        is_risk=True,
    ),
    "as-completed": Source(
        "thread-order",
        "line",
        "the results taken in order",
        "`as_completed` gives results in whatever order the tasks finish.",
        "results = [future.result() for future in futures]",
        is_risk=True,
    ),
    "imap-unordered": Source(
        "thread-order",
        "line",
        "the results taken in order",
        "`imap_unordered` gives results in whatever order the tasks finish.",
        "pool.imap(work, items)",
        is_risk=True,
    ),
    "strings": Source(
        "hash-order",
        "everywhere",
        "the hash seed fixed",
        "The hash of a string, and so the order of a set, is new in each process. "
        "Setting PYTHONHASHSEED inside the script comes too late.",
        "sorted(names)  # in place of the set; zlib.crc32(text.encode()) in place of hash(text)",
        is_risk=True,
        is_replayed=True,
    ),
    "addresses": Source(
        "hash-order",
        "everywhere",
        "objects hashed in order of use",
        "A set of objects is ordered by their addresses, which are new in each process whatever PYTHONHASHSEED is.",
        "list(dict.fromkeys(items))  # unique, and in their first order",
        is_risk=True,
    ),
    "pool": Source(
        "thread-order",
        "line",
        "one worker in that pool",
        "This pool's tasks share something, such as a list or a generator, and reach it in a varying order.",
        _ORDERED_WORK,
    ),
    "thread": Source(
        "thread-order",
        "line",
        "those threads run one at a time",
        "These threads share something, such as a list or a generator, and reach it in a varying order.",
        _ORDERED_WORK,
    ),
    "entropy": Source(
        "os-entropy",
        "line",
        "that entropy fixed",
        "This takes randomness from the operating system, which no seed controls.",
        "rng = random.Random(0)  # in place of SystemRandom, secrets, os.urandom or uuid4",
    ),
    "clock": Source(
        "clock",
        "everywhere",
        "the clock fixed",
        "The time read here reaches the computation.",
        "seed = 0  # a constant or an argument; and count steps, not seconds",
    ),
    "process-id": Source(
        "os-entropy",
        "line",
        "the process id fixed",
        "The process id, which is new in each run, reaches the computation.",
        "seed = base_seed + rank  # or the worker's id, in place of os.getpid()",
    ),
    "empty": Source(
        "uninitialized-memory",
        "everywhere",
        "empty tensors filled alike",
        "This memory is read before it is written. Each run filled it with other garbage, as an allocator may.",
        "torch.zeros(...)  # in place of empty, or initialise it with nn.init",
        is_replayed=True,
    ),
    "kernel": Source(
        "nondeterministic-kernel",
        "everywhere",
        "deterministic algorithms on",
        "This kernel can give other outputs for the same inputs, as its threads finish in a varying order.",
        "torch.use_deterministic_algorithms(True); torch.backends.cudnn.benchmark = False",
        is_risk=True,
    ),
    "cpu-threads": Source(
        "nondeterministic-kernel",
        "everywhere",
        "torch on one CPU thread",
        "This kernel gives other outputs for the same inputs on several threads, deterministic algorithms or not.",
        "torch.set_num_threads(1)",
    ),
    "listing": Source(
        "external-state",
        None,
        "",
        "A folder's entries come in the file system's order, which differs between disks and copies.",
        "sorted(os.listdir(folder))",
    ),
    "program": Source("external-state", None, "", f"{EXTERNAL_SOURCES['program']} here.", "# store it in a file"),
    "network": Source("external-state", None, "", f"{EXTERNAL_SOURCES['network']} here.", "# download it once"),
}
