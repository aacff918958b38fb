"""Segments in the form that `torch.cuda.memory_snapshot()` gives them."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

from .blocks import ALLOCATED, AWAITING_STREAMS, FREE, UNMAPPED, Block, Segment

_STATES = {ALLOCATED: "active_allocated", AWAITING_STREAMS: "active_pending_free", FREE: "inactive"}


def describe_segments(segments: Iterable[Segment]) -> list[dict[str, Any]]:
    """Each mapped stretch of an expandable segment counts as a segment of its own."""
    return [
        _describe(segment, list(blocks))
        for segment in sorted(segments, key=lambda segment: segment.address)
        for mapped, blocks in groupby(segment, key=lambda block: block.state != UNMAPPED)
        if mapped
    ]


def _describe(segment: Segment, blocks: list[Block]) -> dict[str, Any]:
    return {
        "device": 0,
        "address": blocks[0].address,
        "total_size": sum(block.size for block in blocks),
        "allocated_size": sum(block.size for block in blocks if block.state == ALLOCATED),
        "active_size": sum(block.size for block in blocks if block.state != FREE),
        "requested_size": sum(block.requested for block in blocks),
        "stream": segment.pool.stream,
        "segment_type": "small" if segment.pool.small else "large",
        "segment_pool_id": (0, 0),
        "is_expandable": bool(segment.page_bytes),
        "frames": [],
        "blocks": [
            {
                "address": block.address,
                "size": block.size,
                "requested_size": block.requested,
                "state": _STATES[block.state],
                "frames": [],
            }
            for block in blocks
        ],
    }
