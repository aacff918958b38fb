"""What CUDA refuses and a meta kernel lets pass, refused in CUDA's words."""

from ..card import Card
from ..operators import Named, Operator
from .devices import check_capability, check_devices
from .dtypes import check_dtypes
from .shapes import check_shapes


def refuse_as_cuda_would(card: Card, operator: Operator, named: Named) -> None:
    """All that follows from a call's signature. What follows from its values is in `values`."""
    check_devices(operator, named)
    check_capability(card, operator)
    check_dtypes(operator, named)
    check_shapes(operator, named)
