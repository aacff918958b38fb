"""DataLoaders: the order of their batches, and what their workers produce."""

import time
from typing import Any

import torch
from torch.utils.data._utils import fetch

from ....patches import Function, wrap
from ..callers import user_place
from ..ledger import Ledger
from ..probe import Probe

_HOLD_BACK_SECONDS = 0.2


def watch_loaders(probe: Probe, ledger: Ledger) -> None:
    def make_loader(original: Function, loader: Any, *args: Any, **options: Any) -> None:
        original(loader, *args, **options)
        if not getattr(loader, "in_order", True) and loader.num_workers > 1:
            loader.in_order = probe.meet("unordered-loader", user_place()) == "pinned"
            probe.has_unordered_loader |= not loader.in_order

    def fetch_batch(original: Function, *args: Any) -> Any:
        worker = torch.utils.data.get_worker_info()
        # Each run holds back another worker at first, so that a race does not come out the same by chance.
        if worker and probe.has_unordered_loader and worker.id == probe.variant % 2:
            probe.has_unordered_loader = False
            time.sleep(_HOLD_BACK_SECONDS)
        batch = original(*args)
        if worker:
            ledger.anchor("batch", "batch", batch)
            probe.flush()
        return batch

    wrap(torch.utils.data.DataLoader, "__init__", make_loader)
    wrap(fetch, "_MapDatasetFetcher.fetch", fetch_batch)
    wrap(fetch, "_IterableDatasetFetcher.fetch", fetch_batch)
