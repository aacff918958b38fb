"""The CUDA kernels that may give other outputs for the same inputs.

The table's sources: `docstring` is that of `torch.use_deterministic_algorithms` in torch 2.13, `randomness` is
PyTorch's note on reproducibility, `binary` is a call of `alertNotDeterministic` in torch 2.14.1, and the rest are
PyTorch's files and pull requests.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from windtunnel.core.tables import read_table
from windtunnel.core.trace.shared import Kernel

# Embedding.cu sorts the indices, and adds atomically, only above this many. It does so for small tables.
_MAX_PLAIN_INDICES, _SMALL_TABLE_ROWS = 3072, 512


class Hazard(NamedTuple):
    called: str
    """As the user knows it."""
    condition: str
    with_switch: str
    """What `torch.use_deterministic_algorithms(True)` does: `mended`, `mended-if-strict` (not with `warn_only`),
    `mended-in-python` (by the functional, while the kernel itself raises), `raises`, `may-raise` or `not-covered`."""


def _is_float(kernel: Kernel) -> bool:
    return "float" in kernel.outputs[0].dtype or "complex" in kernel.outputs[0].dtype


def _is_crowded_embedding(kernel: Kernel) -> bool:
    arguments = kernel.arguments
    is_sorted = arguments["indices"].numel > _MAX_PLAIN_INDICES or arguments["scale_grad_by_freq"]
    return bool(is_sorted and arguments["num_weights"] <= _SMALL_TABLE_ROWS)


def _overwrites(kernel: Kernel) -> bool:
    """A mask names each place once, and one value is the same whoever writes it last."""
    indices, values = kernel.arguments["indices"], kernel.arguments["values"]
    is_mask = all(each is None or each.dtype in ("bool", "uint8") for each in indices)
    return not kernel.arguments["accumulate"] and not is_mask and values.numel > 1


_CONDITIONS: dict[str, Callable[[Kernel], object]] = {
    "": lambda kernel: True,
    "floats": _is_float,
    "float-input": lambda kernel: "float" in kernel.inputs[0].dtype,
    "crowded-embedding": _is_crowded_embedding,
    "max-mode": lambda kernel: kernel.arguments["mode"] == 2,
    "scatters-a-tensor": lambda kernel: "src" in kernel.arguments and "reduce" not in kernel.arguments,
    "legacy-reduce": lambda kernel: "src" in kernel.arguments and "reduce" in kernel.arguments,
    "sums": lambda kernel: kernel.arguments["reduce"] in ("sum", "mean") and _is_float(kernel),
    "multiplies": lambda kernel: kernel.arguments["reduce"] == "prod",
    "overwrites": _overwrites,
    "one-row": lambda kernel: _is_float(kernel) and kernel.outputs[0].numel in kernel.outputs[0].shape,
    "reduces": lambda kernel: kernel.arguments["reduction"] != 0,
    "weighted": lambda kernel: kernel.arguments["weights"],
    "with-indices": lambda kernel: "dim" in kernel.arguments,
}


def hazard_of(kernel: Kernel) -> Hazard | None:
    return next((each for each in hazards_named(kernel.name) if _CONDITIONS[each.condition](kernel)), None)


def is_risky_by_name(operator: str) -> bool:
    """For a caller that knows no arguments: whether the usual call may differ, unless the switch is on."""
    usual = ("", "floats", "sums", "reduces")
    return any(each.condition in usual and each.with_switch != "not-covered" for each in hazards_named(operator))


def hazards_named(operator: str) -> list[Hazard]:
    """`operator` is without its namespace and overload."""
    return _table().get(operator.removesuffix("_"), [])


@cache
def _table() -> dict[str, list[Hazard]]:
    table: dict[str, list[Hazard]] = {}
    for row in read_table(__file__, "nondeterministic_ops"):
        for name in row["operators"].split():
            table.setdefault(name, []).append(Hazard(*(row[field] for field in Hazard._fields)))
    return table
