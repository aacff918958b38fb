"""Sparse COO tensors, as far as sparse gradients and their optimizers need them.

Their indices and values are ordinary device tensors. Any other sparse operator is run on the host, if it is small.
"""

from functools import partial
from typing import Any

import torch

from .backend import Operator, aten, implement, library, map_tensors, on_cpu_kernel, overload, tensors_in
from .gpu import VirtualGpu

_KEY = "SparsePrivateUse1"
_COMPRESSED_KEY = "SparseCsrPrivateUse1"
# These only hold or hand out the parts, or call dense operators on them.
_DEVICE_FREE = (
    "_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors", "empty.memory_format", "empty_like",
    "_indices", "_values", "indices", "values", "_nnz", "sparse_dim", "dense_dim", "_dimI", "_dimV", "is_coalesced",
    "_coalesced_", "copy_", "copy_sparse_to_sparse_", "clone", "zero_", "sparse_resize_", "sparse_resize_and_clear_",
    "resize_as_sparse_", "neg", "sqrt", "isnan", "isinf", "abs",
)  # fmt: skip


def install(gpu: VirtualGpu) -> None:
    for name in _DEVICE_FREE:
        if op := overload(name):
            implement(name, on_cpu_kernel(op, "SparseCPU"), _KEY)
    kernels: dict[str, Any] = {
        "_coalesce": lambda tensor: _with_values(tensor, tensor._values().clone(), tensor._indices().clone(), True),
        "_to_dense": lambda tensor, *_: _add(torch.zeros(tensor.shape, dtype=tensor.dtype, device=gpu.device), tensor),
        "sparse_mask": lambda dense, mask: _with_values(mask, dense[tuple(mask._indices())]),
        "add.Tensor": _add,
        "add_.Tensor": _add_in_place,
        "pow.Tensor_Scalar": lambda tensor, power: _with_values(tensor, tensor._values() ** power),
        "mm": _product,
        "addmm": _add_product,
        "_sparse_addmm": _add_product,
    }
    for name, kernel in kernels.items():
        implement(name, kernel, _KEY)
    for name in ("mul.Tensor", "div.Tensor", "mul_.Tensor", "div_.Tensor"):
        implement(name, partial(_scale, gpu, overload(name)), _KEY)
    implement("_to_sparse", partial(on_host, gpu, aten._to_sparse.default))
    implement("_to_sparse.sparse_dim", partial(on_host, gpu, aten._to_sparse.sparse_dim))
    implement("_validate_sparse_coo_tensor_args", lambda *args, **kwargs: None)
    library("_").fallback(partial(on_host, gpu), _KEY)
    library("_").fallback(partial(_refuse, gpu), _COMPRESSED_KEY)
    for layout in ("csr", "csc", "bsr", "bsc"):
        implement(f"_to_sparse_{layout}", partial(_refuse, gpu, f"to_sparse_{layout}"))
    implement("empty.memory_format", partial(_refuse, gpu, "This call"), _COMPRESSED_KEY)


def on_host(gpu: VirtualGpu, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    operator = Operator.of(op)
    host_args, host_kwargs = map_tensors(lambda each: each.detach().cpu(), (args, kwargs), "cpu")
    results = op(*host_args, **host_kwargs)
    if any(each.layout not in (torch.strided, torch.sparse_coo) for each in tensors_in(results)):
        _refuse(gpu, op)
    named, host_named = operator.bind(args, kwargs), operator.bind(host_args, host_kwargs)
    for name in operator.written:
        target = named[name] if named[name].is_sparse else named[name].resize_(host_named[name].shape)
        target.copy_(host_named[name])
    return named[operator.written[0]] if operator.written else map_tensors(lambda each: each.to(gpu.device), results)


def _refuse(gpu: VirtualGpu, op: Any, /, *args: Any, **kwargs: Any) -> None:
    gpu.give_up(f"{op} needs a compressed sparse layout such as CSR. The virtual GPU has only COO.")


def _with_values(tensor: Any, values: Any, indices: Any = None, coalesced: bool | None = None) -> torch.Tensor:
    indices = tensor._indices() if indices is None else indices
    coalesced = tensor.is_coalesced() if coalesced is None else coalesced
    return torch.sparse_coo_tensor(indices, values, tensor.shape, is_coalesced=coalesced, check_invariants=False)


def _add(one: Any, other: Any, alpha: Any = 1) -> Any:
    if not one.is_sparse:
        return _add_in_place(one.clone(), other, alpha)
    values = torch.cat([one._values(), other._values() * alpha])
    return _with_values(one, values, torch.cat([one._indices(), other._indices()], 1), False)


def _add_in_place(one: Any, other: Any, alpha: Any = 1) -> Any:
    if one.is_sparse:
        return one.copy_(_add(one, other, alpha))
    return one.index_put_(tuple(other._indices()), (other._values() * alpha).to(one.dtype), accumulate=True)


def _scale(gpu: VirtualGpu, op: Any, tensor: Any, factor: Any) -> Any:
    if isinstance(factor, torch.Tensor) and factor.dim():
        return on_host(gpu, op, tensor, factor)
    values = op(tensor._values(), factor)
    return tensor if Operator.of(op).written else _with_values(tensor, values)


def _product(one: Any, other: Any) -> Any:
    """Only the memory is modelled: the result is dense, and its values are unknown."""
    if one.is_sparse and other.is_sparse:
        return torch.sparse.mm(one, other)
    sparse, dense = (one, other) if one.is_sparse else (other, one)
    result = dense.new_empty(one.shape[0], other.shape[1])
    return result.add_(sparse._values().sum() * dense.sum())


def _add_product(bias: Any, one: Any, other: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    return _product(one, other).add_(bias)
