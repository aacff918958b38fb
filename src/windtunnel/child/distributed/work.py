"""The handle of a collective."""

from typing import Any

import torch

from ..gpu.backend import native

_queue_after_backward = torch.autograd.Variable._execution_engine.queue_callback


class Work(native._distributed_c10d.Work):  # type: ignore[misc]
    """`done` is the event on NCCL's stream. `stash` is the tensors that torch keeps alive until it is awaited."""

    def __init__(self, outputs: list[torch.Tensor], done: Any = None, stash: list[torch.Tensor] | None = None) -> None:
        super().__init__()
        self._outputs = outputs
        self._done = done
        self._stash = stash or []
        self.source = 0

    def wait(self, timeout: Any = None) -> bool:
        """The current stream waits. The host does not."""
        _finish(self._done, self._stash)
        return True

    synchronize = block_current_stream = wait

    def get_future(self) -> Any:
        # A future's wait is out of our sight. DDP awaits its buckets when backward ends, and others at once.
        if native._current_graph_task_id() == -1:
            self.wait()
        else:
            done, stash = self._done, self._stash
            _queue_after_backward(lambda: _finish(done, stash))
        future: Any = torch.futures.Future()
        future.set_result(self._outputs)
        return future

    def result(self) -> list[torch.Tensor]:
        return self._outputs

    def is_completed(self) -> bool:
        return True

    is_success = is_completed

    def exception(self) -> None:
        return None

    def _source_rank(self) -> int:
        return self.source

    source_rank = _source_rank


def _finish(done: Any, stash: list[torch.Tensor]) -> None:
    if done is not None:
        done.wait()
    stash.clear()
