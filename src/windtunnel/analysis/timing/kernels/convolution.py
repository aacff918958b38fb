"""Convolutions: cuDNN's as implicit matrix products, and depthwise ones by the loads that each product needs."""

from itertools import compress
from math import ceil, prod
from typing import Literal, NamedTuple

from windtunnel.analysis.timing.card import Card, overlapped
from windtunnel.analysis.timing.kernels.elementwise import copy_seconds
from windtunnel.analysis.timing.kernels.matmul import VECTOR_BYTES, Product, arithmetic_seconds, with_memory
from windtunnel.analysis.timing.kernels.reduction import REDUCTION_CYCLES
from windtunnel.analysis.timing.kernels.tensors import is_channels_last, is_dense
from windtunnel.analysis.timing.precision import Precision, is_depthwise, kernel_precision
from windtunnel.core.trace.shared import Kernel, TensorSpec

Pass = Literal["forward", "data", "weight"]

_TUNED_GROUP_CHANNELS = (4, 8, 16, 32)
_NARROWEST_TILE = 64


class _Layer(NamedTuple):
    """A transposed convolution is the data's gradient of a plain one, and is described as that plain one."""

    input: TensorSpec
    weight: TensorSpec
    output: TensorSpec
    groups: int
    stride: int
    """The product over its dimensions."""
    channels_last: bool
    precision: Precision

    @property
    def taps(self) -> int:
        return prod(self.weight.shape[2:])

    @property
    def has_narrow_groups(self) -> bool:
        return self.groups > 1 and self.weight.shape[1] < _NARROWEST_TILE

    @property
    def has_odd_groups(self) -> bool:
        return self.has_narrow_groups and self.weight.shape[1] not in _TUNED_GROUP_CHANNELS

    @property
    def size_bytes(self) -> int:
        return self.input.item_bytes * (self.input.numel + self.weight.numel + self.output.numel)


def convolution_seconds(kernel: Kernel, card: Card) -> float:
    arguments = kernel.arguments
    source, weight, gradient = arguments["input"], arguments["weight"], arguments.get("grad_output")
    result = gradient or kernel.outputs[0]
    channels_last = kernel.backend == "cudnn" and (is_channels_last(source) or is_channels_last(weight))
    first, last = (result, source) if arguments["transposed"] else (source, result)
    precision = kernel_precision(kernel, card.gpu)
    layer = _Layer(first, weight, last, arguments["groups"], prod(arguments["stride"]), channels_last, precision)
    seconds = sum(_relayout_seconds(each, channels_last, card) for each in (source, weight, gradient) if each)
    for each in passes(kernel):
        if is_depthwise(kernel):
            seconds += _depthwise_seconds(layer, each, kernel.backend, card)
        else:
            seconds += _dense_seconds(layer, each, card)
    return seconds + _bias_seconds(kernel, result, card)


def passes(kernel: Kernel) -> list[Pass]:
    arguments = kernel.arguments
    if "output_mask" not in arguments:
        return ["data" if arguments["transposed"] else "forward"]
    gradients: list[Pass] = ["forward" if arguments["transposed"] else "data", "weight"]
    return list(compress(gradients, arguments["output_mask"]))


def _dense_seconds(layer: _Layer, which: Pass, card: Card) -> float:
    fit, precision = card.fit.convolution, layer.precision
    if layer.has_narrow_groups:  # Several run as one wider group, with weights mostly zero.
        least = fit.padded_group_channels if layer.has_odd_groups else fit.group_channels
        products = layer.output.numel * layer.taps * overlapped(layer.weight.shape[1], least)
        arithmetic = 2 * products / card.flops_per_second(precision)
    else:
        arithmetic = arithmetic_seconds(_as_product(layer, which), card)
    size_bytes, transposes = layer.size_bytes, 0.0
    if precision.unit == "tensor-cores":
        arithmetic *= fit.tensor_factor
        transposes = card.memory_seconds(_transpose_passes(layer, card) * size_bytes)
    else:
        arithmetic *= fit.fp32_factor * _winograd_factor(layer, card)
    return transposes + with_memory(arithmetic * _gradient_factor(layer, which, card), size_bytes, precision, card)


def _winograd_factor(layer: _Layer, card: Card) -> float:
    """Winograd's algorithm saves most products of a 3 by 3 filter, if there are channels to pay for its transforms."""
    if layer.weight.shape[2:] != [3, 3] or layer.stride > 1 or layer.groups > 1 or layer.precision.name != "fp32":
        return 1
    fit = card.fit.convolution
    return min(fit.winograd_factor + sum(fit.winograd_channels / count for count in layer.weight.shape[:2]), 1)


def _transpose_passes(layer: _Layer, card: Card) -> float:
    """Tensor Core kernels want the channels last and in whole vectors, so cuDNN rewrites tensors that are not."""
    fit = card.fit.convolution
    if not layer.channels_last:
        return fit.pointwise_transpose_passes if layer.taps == layer.stride == 1 else fit.transpose_passes
    ragged = (each for each in (layer.input, layer.output) if each.shape[1] * each.item_bytes % VECTOR_BYTES)
    return 2 * sum(each.size_bytes for each in ragged) / layer.size_bytes


def _as_product(layer: _Layer, which: Pass) -> Product:
    inputs, outputs, groups = layer.weight.shape[1], layer.weight.shape[0] // layer.groups, layer.groups
    item_bytes, places = layer.input.item_bytes, layer.output.numel // layer.weight.shape[0]
    if layer.precision.unit == "tensor-cores":
        vector = VECTOR_BYTES // item_bytes // (2 if inputs <= 4 else 1)
        inputs = vector * ceil(inputs / vector)
    m, n, k = {
        "forward": (places, outputs, inputs * layer.taps),
        "data": (places * min(layer.stride, layer.taps), inputs, ceil(outputs * max(layer.taps / layer.stride, 1))),
        "weight": (outputs, inputs * layer.taps, places),
    }[which]
    return Product(groups, m, n, k, item_bytes, layer.precision)


def _gradient_factor(layer: _Layer, which: Pass, card: Card) -> float:
    fit, unit = card.fit.convolution, layer.precision.unit
    if which == "data":
        return fit.data_gradient_factor[unit] * (fit.strided_gradient_factor[unit] if layer.stride > 1 else 1)
    if which == "forward":
        return 1
    is_slow = layer.has_odd_groups and layer.channels_last
    return card.fit.jobs.grouped_gradient_factor if is_slow else fit.weight_gradient_factor[unit]


def _depthwise_seconds(layer: _Layer, which: Pass, backend: str | None, card: Card) -> float:
    fit = card.fit.convolution
    # cuDNN's tuned kernels are for 16 bits. Its others load every operand of every product, as torch's does.
    is_tuned = backend == "cudnn" and layer.input.item_bytes == 2
    design = "torch" if not is_tuned else "nhwc" if layer.channels_last else "nchw"
    cycles = layer.output.numel * (layer.taps * fit.depthwise_cycles[design] + fit.depthwise_output_cycles[design])
    # Without a stride, the data's gradient is the forward pass with the filter turned round.
    places = {"forward": 0, "data": layer.input.numel * (layer.stride > 1), "weight": layer.output.numel}[which]
    further = places * layer.taps * card.fit.jobs.depthwise_gradient_cycles / card.cycles_per_second
    return card.streaming_seconds(layer.size_bytes, cycles) + further


def _relayout_seconds(tensor: TensorSpec, channels_last: bool, card: Card) -> float:
    """All three tensors must have the layout that the kernel runs in."""
    has_one_layout = tensor.shape[1] == 1 or prod(tensor.shape[2:]) == 1
    if is_dense(tensor) and (has_one_layout or is_channels_last(tensor) == channels_last):
        return 0
    dims = range(len(tensor.shape))
    order = [0, *dims[2:], 1] if channels_last else list(dims)
    stride = [prod(tensor.shape[inner] for inner in order[order.index(dim) + 1 :]) for dim in dims]
    return copy_seconds(card, tensor, TensorSpec(tensor.shape, stride, tensor.dtype, tensor.item_bytes))


def _bias_seconds(kernel: Kernel, result: TensorSpec, card: Card) -> float:
    """torch adds cuDNN's bias, and sums its gradient, in a kernel of its own."""
    if kernel.arguments.get("bias") and kernel.backend == "cudnn":
        return card.streaming_seconds(2 * result.size_bytes, result.numel * card.fit.jobs.unvectorised_cycles)
    if kernel.arguments.get("output_mask", [False])[-1]:
        return card.streaming_seconds(result.size_bytes, result.numel * REDUCTION_CYCLES)
    return 0
