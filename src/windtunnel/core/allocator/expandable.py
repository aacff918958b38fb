"""Expandable segments: one long range of addresses for each pool, backed page by page."""

from bisect import bisect_left, insort
from operator import attrgetter

from .blocks import FREE, UNMAPPED, Block, Pool
from .settings import round_up

_ADDRESS = attrgetter("address")


def best_fit(pool: Pool, index: int) -> int:
    """Move on from the smallest fit while it could grow larger than the next, to keep growing blocks for last."""
    blocks = pool.blocks
    while blocks[index].segment.page_bytes and index + 1 < len(blocks):
        if _grown_size(blocks[index + 1]) >= _grown_size(blocks[index]):
            break
        index += 1
    return index


def find_room(pool: Pool, size: int) -> Block | None:
    """The first block of the lowest run of free and unmapped blocks that spans `size`."""
    for hole in pool.unmapped:
        start = hole.prev if hole.prev is not None and hole.prev.state == FREE else hole
        block: Block | None = start
        spanned = 0
        while block is not None and block.state in (FREE, UNMAPPED):
            spanned += block.size
            if spanned >= size:
                return start
            block = block.next
    return None


def add_hole(hole: Block) -> None:
    insort(hole.segment.pool.unmapped, hole, key=_ADDRESS)


def bytes_to_map(hole: Block, wanted: int) -> int:
    return min(hole.size, round_up(wanted, hole.segment.page_bytes))


def map_start(hole: Block, size: int) -> Block:
    """Back the first `size` bytes of a hole, and return the free block that now covers them."""
    pool = hole.segment.pool
    if size < hole.size:
        block = hole.cut(size)
    else:
        block = hole
        _remove_hole(hole)
    block.state = FREE
    pool.merge(block)
    pool.add(block)
    return block


def unmap(block: Block) -> int:
    """Give up the whole pages within a free block, and return their size."""
    segment, pool = block.segment, block.segment.pool
    lead = -(block.address - segment.address) % segment.page_bytes
    size = (block.size - lead) // segment.page_bytes * segment.page_bytes
    if size <= 0:
        del pool.releasable[block]
        return 0
    pool.remove(block)
    if lead:
        pool.add(block.cut(lead))
    hole = block
    if size < block.size:
        hole = block.cut(size)
        pool.add(block)
    hole.state = UNMAPPED
    for neighbour in (hole.prev, hole.next):
        if neighbour is not None and neighbour.state == UNMAPPED:
            _remove_hole(neighbour)
            hole.absorb(neighbour)
    add_hole(hole)
    return size


def _remove_hole(hole: Block) -> None:
    holes = hole.segment.pool.unmapped
    del holes[bisect_left(holes, hole.address, key=_ADDRESS)]


def _grown_size(block: Block) -> int:
    return block.size + (block.next.size if block.next is not None and block.next.state == UNMAPPED else 0)
