"""Which unit of the card does a kernel's arithmetic, and in which precision."""

from typing import Literal, NamedTuple

from windtunnel.core.hardware import Gpu
from windtunnel.core.trace.shared import Kernel

_PRECISIONS = {
    "float64": "fp64", "complex128": "fp64", "float16": "fp16", "bfloat16": "bf16", "int8": "int8", "uint8": "int8",
    "float8_e4m3fn": "fp8", "float8_e5m2": "fp8", "float4_e2m1fn_x2": "fp4",
}  # fmt: skip
_TENSOR_CORES_SINCE = {
    "fp16": (7, 0), "int8": (7, 5), "bf16": (8, 0), "tf32": (8, 0), "fp8": (8, 9), "fp4": (10, 0),
}  # fmt: skip


class Precision(NamedTuple):
    unit: Literal["tensor-cores", "cuda-cores"]
    name: str
    """One of `hardware.PRECISIONS`, so `gpu.tflops.get(name)` is the peak rate."""


def operand_dtype(kernel: Kernel) -> str:
    """Of what a matrix product, convolution or attention call multiplies."""
    operands = [each for each in kernel.inputs if each.on_device] or kernel.outputs
    # A bias, a scale or a mask may have another dtype than the operands that are multiplied.
    matrices = [each for each in operands if len(each.shape) >= 2 and each.dtype != "bool"] or operands
    return matrices[0].dtype if matrices else "float32"


def kernel_precision(kernel: Kernel, gpu: Gpu) -> Precision:
    """Only matrix products reach the Tensor Cores. All else in 16 bits is computed in fp32."""
    dtype = operand_dtype(kernel)
    if not kernel.flops or is_depthwise(kernel):
        return Precision("cuda-cores", "fp64" if _PRECISIONS.get(dtype) == "fp64" else "fp32")
    if _PRECISIONS.get(dtype) == "fp64" and kernel.name.startswith("convolution"):
        return Precision("cuda-cores", "fp64")  # Only cuBLAS uses the Tensor Cores for it.
    # The memory-efficient kernel builds fp32 from three TF32 products, whatever the switch says.
    is_tf32 = kernel.switches.get("tf32", False) or kernel.backend == "efficient"
    return product_precision(dtype, gpu, allows_tf32=is_tf32)


def product_precision(dtype: str, gpu: Gpu, *, allows_tf32: bool = False) -> Precision:
    name = _PRECISIONS.get(dtype, "tf32" if allows_tf32 and dtype in ("float32", "complex64") else "fp32")
    if name == "fp64":
        return (
            Precision("tensor-cores", "fp64_tensor") if "fp64_tensor" in gpu.tflops else Precision("cuda-cores", name)
        )
    since = _TENSOR_CORES_SINCE.get(name)
    if since and gpu.compute_capability >= since and name in gpu.tflops and gpu.tensor_core_count != 0:
        return Precision("tensor-cores", name)
    return Precision("cuda-cores", "fp32")


def is_depthwise(kernel: Kernel) -> bool:
    """Whether it is a convolution in which each channel has filters of its own."""
    arguments = kernel.arguments
    is_convolution = kernel.operator in ("aten::convolution", "aten::convolution_backward")
    return bool(is_convolution and arguments["groups"] > 1 and arguments["weight"].shape[1] == 1)
