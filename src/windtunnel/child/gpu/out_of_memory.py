"""PyTorch's out-of-memory message, whose wording scripts and libraries match on."""

from ...core.allocator import CachingAllocator


def describe_out_of_memory(allocator: CachingAllocator, tried_bytes: int, total_bytes: int, limit_bytes: int) -> str:
    free = limit_bytes - allocator.reserved_bytes
    allowed = "" if allocator.allowed_bytes is None else f"{_size(allocator.allowed_bytes)} allowed; "
    return (
        f"CUDA out of memory. Tried to allocate {_size(tried_bytes)}. "
        f"GPU 0 has a total capacity of {_size(total_bytes)} of which {_size(free)} is free. "
        f"Including non-PyTorch memory, this process has {_size(total_bytes - free)} memory in use. {allowed}"
        f"Of the allocated memory {_size(allocator.allocated_bytes)} is allocated by PyTorch, and "
        f"{_size(allocator.reserved_bytes - allocator.allocated_bytes)} is reserved by PyTorch but unallocated."
    )


def _size(size_bytes: int) -> str:
    for unit, name in ((1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")):
        if size_bytes > unit:
            return f"{size_bytes / unit:.2f} {name}"
    return f"{size_bytes} bytes"
