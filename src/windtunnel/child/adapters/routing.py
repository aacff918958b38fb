"""A mixture of experts finds each expert's tokens in a one-hot mask of the router's choices.

With many experts that mask is larger than the tensors whose values are kept, and each expert would seem to get every
token. So it keeps its values whatever its size. It lives for one layer.
"""

import torch

from ..gpu.backend import native, replace_composite
from ..gpu.contents import Values
from ..gpu.gpu import VirtualGpu
from ..gpu.memory import buffer_of

_MOST_BYTES = 512 << 20
_MOST_EXPERTS = 1024


def install(gpu: VirtualGpu) -> None:
    def one_hot(indices: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
        if indices.dtype is not torch.int64:
            raise RuntimeError("one_hot is only applicable to index tensor of type LongTensor.")
        classes = int(indices.max()) + 1 if num_classes == -1 else num_classes
        mask = indices.new_zeros((*indices.shape, classes)).scatter_(-1, indices.unsqueeze(-1), 1)
        with native.DisableTorchFunction():
            choices, buffer = buffer_of(indices).content, buffer_of(mask)
            is_routing = isinstance(choices, Values) and choices.guessed and classes <= _MOST_EXPERTS
            if is_routing and not isinstance(buffer.content, Values) and mask.nbytes <= _MOST_BYTES:
                buffer.content = Values(gpu.contents, mask.nbytes)
                buffer.content.guessed = True
                buffer.content.view(mask).scatter_(-1, choices.view(indices).unsqueeze(-1), 1)
        return mask

    replace_composite("one_hot", one_hot)
