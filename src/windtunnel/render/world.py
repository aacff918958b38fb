"""The ranks of a job on many GPUs, in a line or two."""

from windtunnel.core.results.world import Ranks, Traffic
from windtunnel.core.units.numbers import format_bytes

_TOP_KINDS = 3


def describe_ranks(ranks: Ranks, gpu_count: int) -> str:
    nodes = gpu_count // ranks.gpus_per_node
    where = "one node" if nodes == 1 else f"{nodes:,} nodes of {ranks.gpus_per_node}"
    shown = ranks.collectives[:_TOP_KINDS]
    lines = [f"rank {ranks.rank} of {gpu_count:,}, on {where}{'. In a step:' if shown else ''}"]
    return "\n".join(lines + [_describe_traffic(each, gpu_count) for each in shown])


def _describe_traffic(traffic: Traffic, gpu_count: int) -> str:
    is_pairwise = traffic.operation in ("send", "recv")
    among = "" if is_pairwise or traffic.group_size == gpu_count else f", among {traffic.group_size:,} ranks"
    backend = "" if traffic.backend == "nccl" else f", by {traffic.backend}"
    return f"{traffic.count:,} {traffic.operation}, {format_bytes(traffic.size_bytes)} in all{among}{backend}"
