"""Takes Inductor's output just before it would be built: the wrapper's source, and what each kernel touches."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from math import prod
from types import SimpleNamespace
from typing import Any

from torch._inductor import select_algorithm
from torch._inductor.codegen.triton import TritonKernel, TritonScheduling
from torch._inductor.codegen.triton_combo_kernel import ComboKernel
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.dependencies import MemoryDep
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import BaseSchedulerNode
from torch._inductor.select_algorithm import AlgorithmSelectorCache, TritonTemplateKernel
from torch._inductor.virtualized import V

from ..patches import Function, replace, wrap
from ..steps.finder import StepFinder
from .fused import FusedKernel, Operand
from .program import Program


def install(finder: StepFinder) -> None:
    def program_of(graph: Any) -> Program:
        while parent := getattr(graph, "parent", None):  # A branch of `torch.cond` shares its parent's source.
            graph = parent
        if "rehearsed" not in vars(graph):
            graph.rehearsed = Program(finder)
        return graph.rehearsed  # type: ignore[no-any-return]

    def define_kernel(_: Function, scheduling: Any, source: str, schedule: Any, kernel: Any) -> str:
        nodes = [leaf for node in schedule if isinstance(node, BaseSchedulerNode) for leaf in node.get_nodes()]
        fused = FusedKernel(finder.gpu, _family(kernel, nodes), _operators(nodes), _operands(kernel, nodes))
        return program_of(V.graph).add_kernel(fused)

    def enter_context(_: Function, wrapper: Any, node: Any) -> None:
        wrapper.writeline(program_of(V.graph).add_place(node))

    def load(_: Function, graph: Any, source: Any) -> Any:
        graph.cache_key, graph.cache_path, graph.cache_linemap = "rehearsed", "", []
        constants = graph.constants | graph.torchbind_constants | getattr(graph, "opaque_value_type_classes", {})
        return program_of(graph).load(source.value, constants)

    hooks = (
        (TritonScheduling, "define_kernel", define_kernel),
        (TritonKernel, "codegen_kernel", _write_body),
        (ComboKernel, "codegen_kernel", _write_bodies),
        (ComboKernel, "call_kernel", _call_combo),
        (TritonTemplateKernel, "jit_lines", lambda *_: ""),
        (AlgorithmSelectorCache, "__call__", _take_first_choice),
        (PythonWrapperCodegen, "enter_context", enter_context),
        (PythonWrapperCodegen, "write_triton_header_once", lambda *_: None),
        (GraphLowering, "_compile_to_module_lines", load),
    )
    for owner, name, around in hooks:
        wrap(owner, name, around)
    # A template, which without tuning only `flex_attention` uses, is loaded so that it could be timed.
    loaded = SimpleNamespace(__file__="", key="")
    replace(select_algorithm, "PyCodeCache", SimpleNamespace(load=lambda *_, **__: loaded))


def _take_first_choice(original: Function, selector: Any, name: str, choices: Any, *args: Any, **kwargs: Any) -> Any:
    """Among several kernels Inductor would time each. The library's comes first, where there is one."""
    return original(selector, name, choices[:1], *args, **kwargs)


def _write_body(_: Function, kernel: Any, name: str | None = None) -> str:
    """The body settles the arguments. The rest of the source is for Triton, and cannot be written without it."""
    kernel.codegen_body()
    kernel.triton_meta, kernel.inductor_meta = {}, {}
    return ""


def _write_bodies(original: Function, kernel: Any, name: str | None = None) -> str:
    for each in kernel.sub_kernels:
        _write_body(original, each)
    return ""


def _call_combo(_: Function, kernel: Any, *args: Any) -> None:
    """Its own call needs the grid, which is part of the source. The kernel's name comes last."""
    V.graph.wrapper_code.generate_kernel_call(args[-1], kernel.args.python_argdefs()[1])


def _family(kernel: Any, nodes: list[Any]) -> str:
    if isinstance(kernel, ComboKernel):
        return "foreach"
    if isinstance(kernel, TritonTemplateKernel):
        return "attention" if "arg_Q" in kernel.args.input_buffers.values() else "template"
    return "reduction" if any(node.is_reduction() or node.is_split_scan() for node in nodes) else "pointwise"


def _operators(nodes: list[Any]) -> list[str]:
    """Those of the script, before they were decomposed."""
    origins = (origin.meta.get("original_aten") for node in nodes for origin in node.node.get_origins())
    return sorted({each._overloadpacket.__name__ for each in origins if hasattr(each, "_overloadpacket")})


def _operands(kernel: Any, nodes: list[Any]) -> list[Operand]:
    reads, writes = (_shares(nodes, side) for side in ("reads", "writes"))
    operands = []
    for definition, buffer in zip(*kernel.args.python_argdefs()[:2], strict=True):
        is_read, is_written = definition.name.startswith(("in_", "arg_")), "out_ptr" in definition.name
        source = buffer
        if is_read and is_written:  # It may only lend its memory: what it held was made in this very kernel.
            source = kernel.args.inplace_buffers[buffer].other_names[0]
            is_read = source not in writes
        operands.append(Operand(definition.name, reads.get(source, 1) * is_read, writes.get(buffer, 1) * is_written))
    return operands


def _shares(nodes: list[Any], side: str) -> dict[str, float]:
    """How much of each buffer is touched: a lookup reads a few rows of its table, a slice a part of its base."""
    touched: dict[str, dict[Any, int]] = defaultdict(dict)
    for node in nodes:
        for each in getattr(node.read_writes, side):
            if isinstance(each, MemoryDep):
                used = [size for name, size in each.ranges.items() if each.index.has(name)]
                touched[each.name][each.index] = _count(chain(*node.get_ranges()) if each.is_indirect() else used)
    real_names = V.graph.scheduler.mutation_real_name
    return {
        real_names.get(name, name): min(sum(counts.values()) / max(_count([V.graph.get_numel(name)]), 1), 1)
        for name, counts in touched.items()
    }


def _count(sizes: Iterable[Any]) -> int:
    sizevars: Any = V.graph.sizevars
    hint = getattr(sizevars, "optimization_hint", None) or sizevars.size_hint
    return prod(int(hint(size, fallback=1)) for size in sizes)
