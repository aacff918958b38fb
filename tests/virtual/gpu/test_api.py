"""Every public name of torch's CUDA API works, or ends the rehearsal with a reason."""

import copy
import importlib
import inspect
import os
import pickle
import re
from pathlib import Path

import pytest
import torch

MODULES = (
    "cuda", "cuda.memory", "cuda.random", "cuda.profiler", "cuda.tunable", "cuda.graphs", "backends.cuda",
    "backends.cudnn", "accelerator", "accelerator.memory",
)  # fmt: skip


def without_arguments(module):
    for name in getattr(module, "__all__", None) or [each for each in dir(module) if not each.startswith("_")]:
        value = getattr(module, name)
        try:
            inspect.signature(value).bind()
        except (TypeError, ValueError):
            continue
        if "typing" not in getattr(value, "__module__", ""):
            yield name, value


@pytest.mark.filterwarnings("ignore")
def test_each_function_that_needs_no_argument_answers_or_gives_a_reason(gpu):
    torch.ones(1).cuda()
    called, faults = 0, {}
    for module in MODULES:
        for name, function in without_arguments(importlib.import_module(f"torch.{module}")):
            called += 1
            try:
                function()
            except gpu.GaveUp:
                pass
            except Exception as error:
                faults[f"{module}.{name}"] = error
    assert not faults
    assert called > 150


def test_the_properties_are_those_that_torch_declares(gpu):
    stubs = Path(torch.__path__[0], "_C", "__init__.pyi").read_text()
    names = re.findall(r"(\w+): ", re.search(r"class _CudaDeviceProperties:\n((?:    .*\n)+)", stubs)[1])
    properties = torch.cuda.get_device_properties(0)
    assert len(names) > 10
    assert [name for name in names if not hasattr(properties, name)] == []
    assert (properties.L2_cache_size, properties.shared_memory_per_block_optin) == (40 << 20, 163 << 10)


def test_the_libraries_settings_can_be_set_and_read_back(gpu):
    backends = torch.backends.cuda
    assert backends.preferred_linalg_library("cusolver").name == "Cusolver"
    assert backends.preferred_blas_library("cublaslt").name == "Cublaslt"
    backends.cufft_plan_cache.max_size = 8
    backends.cufft_plan_cache.clear()
    assert (backends.cufft_plan_cache[0].max_size, backends.cufft_plan_cache.size) == (8, 0)


def test_the_workspace_has_the_size_that_the_script_set(gpu):
    if hasattr(torch.backends.cuda, "cublas_workspace_size"):
        torch.backends.cuda.cublas_workspace_size(1 << 20)
        torch.ones(2, 2).cuda() @ torch.ones(2, 2).cuda()
        assert torch.cuda.memory_allocated() == 1 << 20


def test_raw_memory_counts_until_it_is_deleted(gpu):
    pointer = torch.cuda.caching_allocator_alloc(4096)
    assert torch.cuda.memory_allocated() == 4096
    torch.cuda.caching_allocator_delete(pointer)
    assert torch.cuda.memory_allocated() == 0


def test_a_copied_generator_stays_on_the_device(gpu):
    generator = torch.Generator("cuda").manual_seed(7)
    for other in (copy.copy(generator), copy.deepcopy(generator), pickle.loads(pickle.dumps(generator))):
        assert (other.device.type, other.initial_seed()) == ("cuda", 7)
        assert torch.randn(2, device="cuda", generator=other).is_cuda


def test_a_script_that_hides_every_card_has_none(gpu):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with pytest.raises(RuntimeError, match="No CUDA GPUs"):
        torch.ones(1).cuda()
