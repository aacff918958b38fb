"""PyTorch's CUDA caching allocator as a pure model. Standard library only, so both processes can run it."""

from .blocks import Block, falling_addresses
from .caching import CachingAllocator, OutOfMemory
from .settings import Settings, settings_text

__all__ = ["Block", "CachingAllocator", "OutOfMemory", "Settings", "falling_addresses", "settings_text"]
