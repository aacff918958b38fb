import sys

import pytest
import torch

from windtunnel.child.gpu import host_weights


@pytest.mark.parametrize("by_advice", sorted({False, sys.platform == "linux"}))
def test_pages_that_are_handed_back_read_as_zeros_and_spare_their_neighbours(monkeypatch, by_advice):
    monkeypatch.setattr(host_weights, "_ADVICE_ZEROES", by_advice)
    values = torch.ones(1 << 20, dtype=torch.uint8)
    host_weights._zero_lazily(values.data_ptr() + 5, len(values) - 10)
    assert values.nonzero().flatten().tolist() == [*range(5), *range(len(values) - 5, len(values))]
