"""The paths by which a trace names modules."""

import re
from functools import cache


@cache
def without_indices(path: str) -> str:
    """`GPT.blocks.*.mlp` for `GPT.blocks.7.mlp`, so that like layers are counted together."""
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", path)
