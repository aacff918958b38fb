"""What every other part builds on. This file imports nothing, since the child loads `trace` and `allocator`."""
