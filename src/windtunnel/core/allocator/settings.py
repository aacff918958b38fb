"""The allocator's settings and the sizes that follow from them, after PyTorch's `c10/core/AllocatorConfig.cpp`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

INTERVALS = 16
"""`roundup_power2_divisions` has one figure for each doubling of size from 1 MiB to 64 GiB."""

# C++'s stoull and stod read the number at the start of a token and ignore the rest, so "128MB" is 128.
_INTEGER = re.compile(r"[+-]?[0-9]{1,20}")
_REAL = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


@dataclass(frozen=True)
class ConfigOption:
    """One `key:value` pair. A bracketed value is kept as its tokens."""

    key: str
    tokens: list[str]
    index: int
    """Where the value stands among all the tokens."""

    def __str__(self) -> str:
        return f"{self.key}:{''.join(self.tokens)}"

    def word(self) -> str:
        if not self.tokens:
            raise ValueError(f"Index out of bounds in ConfigTokenizer: {self.key} has no value")
        return self.tokens[0]

    def boolean(self) -> bool:
        word = self.word()
        refusal = f"Expected 'True' or 'False' at index {self.index} in ConfigTokenizer but got '{word}'"
        require(word in ("True", "False"), refusal)
        return word == "True"

    def integer(self) -> int:
        return self._to_integer(self.word())

    def real(self) -> float:
        match = _REAL.match(self.word())
        if match is None:
            raise ValueError(f"stod: {self.key} needs a number but got '{self.word()}'")
        return float(match[0])

    def divisions(self) -> tuple[int, ...]:
        """`4`, or `[256:1,512:2,>:4]` with sizes in MiB, as one figure for each interval."""
        if self.word() == "[":
            return self._divisions_by_size()
        require(self.integer().bit_count() == 1, "For roundups, the divisions has to be power of 2")
        return (self.integer(),) * INTERVALS

    def _divisions_by_size(self) -> tuple[int, ...]:
        require(self.tokens[-1] == "]", "Expected closing bracket ']' in ConfigTokenizer but reached end of config")
        body = self.tokens[1:-1]
        require(len(body) % 4 in (0, 3), f"Index out of bounds in ConfigTokenizer: {self} is not a list of size:count")
        divisions = [0] * INTERVALS
        last: int | None = None
        for boundary, word in zip(body[0::4], body[2::4], strict=True):
            count = self._to_integer(word)
            require(count.bit_count() <= 1, "For roundups, the divisions has to be power of 2 or 0 to disable roundup")
            if boundary == ">":
                covered = range((last or 0) + 1, INTERVALS)
            else:
                size_mib = self._to_integer(boundary)
                require(size_mib.bit_count() == 1, "For roundups, the intervals have to be power of 2")
                index = min(size_mib.bit_length(), INTERVALS) - 1
                covered = range(0 if last is None else index, index + 1)
                last = index
            for interval in covered:
                divisions[interval] = count
        return tuple(divisions)

    def _to_integer(self, word: str) -> int:
        match = _INTEGER.match(word)
        if match is None or abs(int(match[0])) >= 2**64:
            raise ValueError(f"stoull: {self.key} needs a whole number but got '{word}'")
        return int(match[0]) % 2**64


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def read_options(text: str) -> list[ConfigOption]:
    """Split the text into options. PyTorch steps over the separators without looking at them, and so does this."""
    tokens = re.findall(r"[,:\[\]]|[^,:\[\]]+", re.sub(r"\s", "", text, flags=re.ASCII))
    options = []
    at = 0
    while at < len(tokens):
        start = end = at + 2
        if tokens[start : start + 1] == ["["]:
            end = tokens.index("]", start) if "]" in tokens[start:] else len(tokens)
        options.append(ConfigOption(tokens[at], tokens[start : end + 1], start))
        at = end + 2
    return options


MIB = 1 << 20
MIN_BLOCK_BYTES = 512
SMALL_BYTES = MIB
"""The largest request that the small pool serves."""
SMALL_SEGMENT_BYTES = 2 * MIB
OWN_SEGMENT_FROM_BYTES = 10 * MIB
"""From this size a request gets a segment of its own size."""
UNLIMITED = 2**64 - 1

# The first that is set wins, even when it is empty. The older names come first.
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")

# These govern host memory and locking, and leave the card's memory as it is.
_HARMLESS_SWITCHES = {
    "pinned_free_catch_all",
    "pinned_use_background_threads",
    "pinned_use_cuda_host_register",
    "pinned_use_hip_host_register",
    "release_lock_on_cudamalloc",
    "release_lock_on_hipmalloc",
}
_HARMLESS_NUMBERS = {"pinned_max_cached_size_mb", "pinned_max_round_threshold_mb"}
_UNMODELLED_SWITCHES = {"graph_capture_record_stream_reuse", "throw_on_cudamalloc_oom"}
# Newer than torch 2.14, which refuses them.
_UNMODELLED_VALUES = {"expandable_segments_reserve", "expandable_segments_reserve_by_class"}


def settings_text(environ: Mapping[str, str]) -> str:
    """The text that PyTorch would read its allocator's settings from."""
    return next((environ[name] for name in _VARIABLES if name in environ), "")


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


@dataclass(frozen=True)
class Settings:
    """What PYTORCH_ALLOC_CONF can change. `Settings()` is PyTorch's default."""

    large_segment_bytes: int = 20 * MIB
    max_split_bytes: int = UNLIMITED
    """Blocks from this size are "oversize": never split, and never given to a smaller request."""
    max_non_split_rounding_bytes: int = 20 * MIB
    """An oversize block serves a request only when it wastes less than this."""
    garbage_collection_threshold: float = 0.0
    """Takes effect only with a `per_process_memory_fraction` under 1, as in PyTorch."""
    roundup_power2_divisions: tuple[int, ...] = ()
    expandable_segments: bool = False
    per_process_memory_fraction: float = 1.0
    unmodelled: tuple[str, ...] = ()
    """Options that PyTorch accepts, that could change memory, and that this model leaves out."""

    @classmethod
    def parse(cls, text: str, previous: "Settings | None" = None) -> "Settings":
        """Read the settings, or raise ValueError where PyTorch would refuse them.

        With `previous` it acts as a change at run time does: some options go back to their defaults and the rest stay.
        """
        kept = previous or cls()
        settings = cls(
            large_segment_bytes=kept.large_segment_bytes,
            max_non_split_rounding_bytes=kept.large_segment_bytes,
            expandable_segments=kept.expandable_segments,
            per_process_memory_fraction=kept.per_process_memory_fraction,
            unmodelled=kept.unmodelled,
        )
        # The segment size is the floor of two other options, wherever it stands.
        for option in sorted(read_options(text), key=lambda option: option.key != "large_segment_size_mb"):
            settings = _apply(settings, option)
        return settings

    def block_bytes(self, requested: int) -> int:
        """The request after rounding."""
        if self.roundup_power2_divisions:
            doubling = requested.bit_length() - 1
            divisions = self.roundup_power2_divisions[min(max(doubling - 20, 0), INTERVALS - 1)]
            if divisions > 1 and requested > MIN_BLOCK_BYTES * divisions:
                return round_up(requested, (1 << doubling) // divisions)
        return (requested + MIN_BLOCK_BYTES - 1) & -MIN_BLOCK_BYTES

    def segment_bytes(self, size: int) -> int:
        """What is asked of the driver for a block that the cache cannot serve."""
        if size <= SMALL_BYTES:
            return SMALL_SEGMENT_BYTES
        if size < OWN_SEGMENT_FROM_BYTES:
            return self.large_segment_bytes
        return round_up(size, 2 * MIB)


def _apply(settings: Settings, option: ConfigOption) -> Settings:
    match option.key:
        case "large_segment_size_mb":
            size = option.integer() * MIB
            require(size > OWN_SEGMENT_FROM_BYTES, "CachingAllocator option large_segment_size_mb must be > 10 MB")
            return replace(settings, large_segment_bytes=size, max_non_split_rounding_bytes=size)
        case "max_split_size_mb":
            return replace(settings, max_split_bytes=_at_least_a_segment(settings, option))
        case "max_non_split_rounding_mb":
            return replace(settings, max_non_split_rounding_bytes=_at_least_a_segment(settings, option))
        case "garbage_collection_threshold":
            require(0 < option.real() < 1, "garbage_collect_threshold is invalid, set it in (0.0, 1.0)")
            return replace(settings, garbage_collection_threshold=option.real())
        case "per_process_memory_fraction":
            require(0 <= option.real() <= 1, "per_process_memory_fraction is invalid, set it in [0.0, 1.0]")
            return replace(settings, per_process_memory_fraction=option.real())
        case "roundup_power2_divisions":
            return replace(settings, roundup_power2_divisions=option.divisions())
        case "expandable_segments":
            return replace(settings, expandable_segments=option.boolean())
    if _is_unmodelled(option):
        return replace(settings, unmodelled=tuple(dict.fromkeys((*settings.unmodelled, str(option)))))
    return settings


def _at_least_a_segment(settings: Settings, option: ConfigOption) -> int:
    least = settings.large_segment_bytes // MIB
    require(option.integer() >= least, f"CachingAllocator option {option.key} too small, must be >= {least}")
    return min(option.integer() * MIB, UNLIMITED)


def _is_unmodelled(option: ConfigOption) -> bool:
    """Check an option that the model has no field for, and say whether it could matter."""
    key = option.key
    if key == "backend":
        known = option.word() in ("native", "cudaMallocAsync")
        require(known, "Unknown allocator backend, options are native and cudaMallocAsync")
        return option.word() != "native"
    if key in _UNMODELLED_SWITCHES or key in _HARMLESS_SWITCHES:
        return option.boolean() and key in _UNMODELLED_SWITCHES
    if key == "pinned_num_register_threads":
        count = option.integer()
        require(count.bit_count() == 1, f"Number of register threads has to be power of 2, got {count}")
        require(count <= 128, f"Number of register threads should be less than or equal to 128, got {count}")
    elif key == "pinned_reserve_segment_size_mb":
        require(option.integer() > 0, "Pinned reserve segment size has to be greater than 0")
    elif key in _HARMLESS_NUMBERS:
        option.integer()
    else:
        require(key in _UNMODELLED_VALUES, f"Unrecognized key '{key}' in Accelerator allocator config.")
    return key in _UNMODELLED_VALUES
