"""One failed allocation, with whatever figures its report gave. Sizes are in bytes, and None where it gave none."""

from dataclasses import dataclass, field

from windtunnel.core.results.oom import Framework, Stage


@dataclass
class Failure:
    framework: Framework | None = None
    tags: set[str] = field(default_factory=set)
    """What the wording shows: the platform, the releases, a retry that is no failure. See `data/wordings.csv`."""
    device: int | None = None
    card: str | None = None
    file: str | None = None
    line: int | None = None
    script: str | None = None
    stage: Stage | None = None

    request: int | None = None
    capacity: int | None = None
    limit: int | None = None
    """The most that the framework may take: a PyTorch memory fraction, or a pool."""
    free: int | None = None
    free_at_start: int | None = None
    allocated: int | None = None
    reserved: int | None = None
    """Allocated and idle together."""
    idle: int | None = None
    private: int | None = None
    """Held for CUDA graphs, and counted in `allocated`."""
    overhead: int | None = None
    own: int | None = None
    """All that this process holds, by the driver's count."""
    processes: list[int] = field(default_factory=list)
    """What each process listed by number holds. In a container this one is among them."""

    program: int | None = None
    """All that the compiled XLA program needs."""
    occupancy: float | None = None
    """The share of the pool in use."""
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    allocator: str | None = None

    @property
    def detail(self) -> int:
        """How many figures it has."""
        figures = (self.request, self.capacity, self.limit, self.free, self.allocated, self.reserved, self.program)
        return sum(figure is not None for figure in (*figures, self.occupancy))
