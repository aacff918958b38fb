"""Whether a loader's batches vary in length, and which of them is the longest."""

import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

_SECONDS_TO_SEARCH = 5
_MOST_SAMPLES = 200_000
_MOST_DEPTH = 4

Shapes = tuple[tuple[int, ...], ...]


class Longest(NamedTuple):
    batch: Any
    samples_measured: int
    samples: int


def shapes_of(batch: Any) -> Shapes:
    """Text that the loop tokenizes itself counts by its longest string."""
    leaves = list(_leaves(batch, _MOST_DEPTH))
    tensors = tuple(tuple(each.shape) for each in leaves if isinstance(each, torch.Tensor))
    has_inputs = any(len(shape) > 1 for shape in tensors)
    texts = [len(each) for each in leaves if isinstance(each, str) and not has_inputs]
    return (*tensors, (len(texts), max(texts))) if texts else tensors


def lengths_vary(seen: set[Shapes]) -> bool:
    """The last batch of an epoch is shorter in its first dimension alone."""
    return len(seen) > 2 or len({frozenset(shape[1:] for shape in shapes) for shapes in seen}) > 1


def find_longest(iterator: Any) -> Longest | None:
    """Of the batches that the sampler gives in one epoch, the one that is largest once padded."""
    dataset, deadline = iterator._dataset, time.monotonic() + _SECONDS_TO_SEARCH
    if isinstance(dataset, torch.utils.data.IterableDataset):
        return None
    longest: Any = None
    most = measured = 0
    try:
        for indices in iterator._index_sampler:
            samples = _fetch(dataset, indices) if iterator._auto_collation else [dataset[indices]]
            measured += len(samples)
            if (size := len(samples) * max(map(_size_of, samples))) > most:
                most, longest = size, samples if iterator._auto_collation else samples[0]
            if measured >= _MOST_SAMPLES or time.monotonic() > deadline:
                return Longest(iterator._collate_fn(longest), measured, max(len(dataset), measured))
        return Longest(iterator._collate_fn(longest), measured, measured)
    except Exception:  # The data set may work only in a worker. The report then says that this was not reached.
        return None


def _fetch(dataset: Any, indices: Any) -> Any:
    fetch_all = getattr(dataset, "__getitems__", None)
    return fetch_all(indices) if fetch_all else [dataset[index] for index in indices]


def _size_of(sample: Any) -> int:
    """In elements. Text counts only where nothing has been made of it yet."""
    leaves = list(_leaves(sample, _MOST_DEPTH))
    arrays = [each for each in leaves if not isinstance(each, str)]
    numbers = sum(len(each) if isinstance(each, list | tuple) else torch.Size(each.shape).numel() for each in arrays)
    return numbers if numbers > len(arrays) else max(sum(len(each) for each in leaves if isinstance(each, str)), 1)


def _leaves(value: Any, depth: int) -> Iterator[Any]:
    """Tensors, arrays, strings and lists of numbers."""
    is_sequence = isinstance(value, list | tuple)
    if isinstance(value, str) or isinstance(getattr(value, "shape", None), tuple):
        if not getattr(value, "is_nested", False):
            yield value
    elif is_sequence and value and isinstance(value[0], int | float) and isinstance(value[-1], int | float):
        yield value
    elif depth and (is_sequence or isinstance(value, Mapping)):
        for each in value if is_sequence else value.values():
            yield from _leaves(each, depth - 1)
    elif depth and isinstance(fields := getattr(value, "__dict__", None), dict):
        yield from _leaves(fields, min(depth - 1, 2))
