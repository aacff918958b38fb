"""What differs in two set-ups, and how close their results can be expected to come."""

from typing import Literal

from windtunnel.core.results.repro import SetupDifference
from windtunnel.diagnose.repro.compare.history import History

Expected = Literal["identical", "rounding", "different"]

# Ten to a thousand times the unit roundoff of the coarsest products: 52, 23, 10, 10 and 7 mantissa bits.
# The sketches hold float32, so float64 cannot be told any finer than that.
_TOLERANCES = {"float64": 1e-6, "float32": 1e-4, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 5e-2}
_TF32_SWITCHES = ("tf32_matmul", "tf32_convolution")


def setup_differences(first: History, second: History) -> list[SetupDifference]:
    return [
        SetupDifference(name=name, first=first.setup.get(name), second=second.setup.get(name))
        for name in first.setup | second.setup
        if first.setup.get(name) != second.setup.get(name)
    ]


def default_tolerance(first: History, second: History) -> float:
    return max(_TOLERANCES.get(_precision(history), _TOLERANCES["float32"]) for history in (first, second))


def _precision(history: History) -> str:
    precision = history.setup.get("precision", "float32")
    has_convolution = any("conv" in operator.name or "rnn" in operator.name for operator in history.operators)
    uses_tf32 = history.setup.get("tf32_matmul") == "True" or (
        history.setup.get("tf32_convolution") == "True" and has_convolution
    )
    return "tf32" if uses_tf32 and precision == "float32" else precision


def expect_across_setups(first: History, second: History) -> tuple[Expected, str]:
    changed = {difference.name for difference in setup_differences(first, second)}
    if (first.draws_on_device or second.draws_on_device) and changed & {"device", "gpu"}:
        return "different", "random numbers are drawn on the device, and one seed need not give the same on another"
    if changed & {"script", "arguments", "ranks"}:
        return "different", "the script, its arguments or the number of ranks changed"
    if "tf32" in (_precision(first), _precision(second)) and changed & {*_TF32_SWITCHES, "gpu"}:
        return "rounding", "TF32 keeps 10 mantissa bits of 23, so products differ from about the third digit"
    if changed:
        return "rounding", "another card, version or number of threads picks other kernels, which add in another order"
    return "identical", "the two set-ups are the same"


def expect_across_settings(first: History, second: History, *, is_resumed: bool) -> tuple[Expected, str]:
    if is_resumed:
        return "identical", "a resumed run that restores everything repeats the unbroken one"
    if len(first.steps[0].losses) != len(second.steps[0].losses):
        if first.has_batch_norm:
            return "different", "batch normalisation sees only one micro-batch at a time"
        if first.has_dropout:
            return "different", "dropout draws other masks for micro-batches"
    return "rounding", "settings that train alike may still add in another order"
