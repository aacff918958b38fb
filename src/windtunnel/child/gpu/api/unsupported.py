"""What the virtual GPU cannot do. Each either ends the rehearsal with its reason, or is replaced and reported."""

from typing import Any, NoReturn

import torch

from ....core.trace.notes import Simplification
from ...imports import when_imported
from ...patches import decorate, replace
from ..backend import library
from ..gpu import VirtualGpu
from ..memory import is_on_device

_GRAPHS = "CUDA graphs keep memory in a pool of their own, which is not modelled."
_POINTER = "It hands a GPU tensor's memory to another library, and a rehearsal has no such memory."
# Under `torch`.
_REFUSED = {
    _GRAPHS: ("cuda.CUDAGraph.__new__", "cuda.graphs._graph_pool_handle", "accelerator.Graph.__new__"),
    "A memory pool of the script's own is not modelled.": ("cuda.MemPool.__new__",),
    "An allocator of the script's own is not modelled.": (
        "cuda.CUDAPluggableAllocator.__init__", "cuda.change_current_allocator", "cuda.memory.change_current_allocator",
    ),
    "It takes a handle of cuBLAS or cuSOLVER to call that library itself, which needs a real card.": (
        "cuda.current_blas_handle", "cuda.current_solver_handle",
    ),
    "A green context has only some of the card's multiprocessors, which is not modelled.": (
        "cuda.GreenContext.__new__", "cuda.GreenContext.create",
    ),
    "GPUDirect Storage moves a GPU tensor's bytes, and a rehearsal has none.": (
        "cuda.gds.GdsFile.__init__", "cuda.gds.gds_register_buffer", "cuda.gds.gds_deregister_buffer",
    ),
    "It drives several GPUs from one process through torch.cuda.nccl, and a rehearsal follows one GPU.": tuple(
        f"cuda.nccl.{name}" for name in ("all_reduce", "all_gather", "broadcast", "reduce", "reduce_scatter")
    ),
    "It compiles a kernel with the jiterator, which needs a real card.": ("cuda.jiterator._JittedFunction.__call__",),
}  # fmt: skip


def install(gpu: VirtualGpu) -> None:
    for reason, paths in _REFUSED.items():
        for path in paths:
            replace(torch, path, _refusal(gpu, reason), required=False)
    for key, kind in (("NestedTensorPrivateUse1", "Nested"), ("QuantizedPrivateUse1", "Quantized")):
        library("_").fallback(_refusal(gpu, f"{kind} tensors on the GPU cannot be rehearsed."), key)
    when_imported("transformers.integrations.hub_kernels", lambda _: gpu.note(Simplification("hub-kernels-off")))
    _refuse_tuning(gpu)
    _guard_pointers(gpu)


def _refusal(gpu: VirtualGpu, reason: str) -> Any:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        gpu.give_up(reason)

    return refuse


def _refuse_tuning(gpu: VirtualGpu) -> None:
    """TunableOp is off, and may be asked about or switched off."""
    refuse = _refusal(gpu, "TunableOp times kernels on the card. Rehearse without torch.cuda.tunable.")
    for name in torch.cuda.tunable.__all__:
        if name.endswith("is_enabled"):
            replace(torch.cuda.tunable, name, lambda: False)
        else:
            is_switch = name.endswith("enable")
            replace(torch.cuda.tunable, name, (lambda val=True: refuse() if val else None) if is_switch else refuse)


def _guard_pointers(gpu: VirtualGpu) -> None:
    def guarded(export: Any) -> Any:
        def export_host_tensor(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if is_on_device(tensor):
                gpu.give_up(_POINTER)
            return export(tensor, *args, **kwargs)

        return export_host_tensor

    decorate(torch.Tensor, "__dlpack__", guarded)
    for owner in (torch, torch.utils.dlpack):
        decorate(owner, "to_dlpack", guarded)
