"""Spares a stage of `torch.distributed.pipelining` the rehearsal of the stages after it. Tried on torch 2.13.

Newer releases ask the later stages two things before the first step, and this stage can answer both itself.
"""

from functools import partial
from typing import Any

import torch

from ..imports import when_imported
from ..patches import Function, wrap


def install() -> None:
    when_imported("torch.distributed.pipelining.stage", _adapt)


def _adapt(module: Any) -> None:
    def vote_alone(original: Function, stage: Any, has_backward: bool, received_acc: Any = None) -> torch.Tensor:
        """On whether shapes were given or must be inferred. One script gives them to all stages or to none."""
        vote = torch.tensor([not module.InferenceMode.needs_dynamic(stage._user_meta, has_backward)], device="cpu")
        return vote if received_acc is None else vote & received_acc

    def mirror_gradients(original: Function, stage: Any, source_stage: int) -> Any:
        """A plain tensor's gradient is like the tensor. A DTensor's may be placed otherwise."""
        outputs = stage._stage_meta.outputs
        if source_stage < stage.stage_index or any(type(each) is not module._TensorMeta for each in outputs):
            return original(stage, source_stage)
        return module._StageBackwardMeta(backward_metas=module._derive_grad_metas(outputs))

    patch = partial(wrap, module.PipelineStage, required=False)
    patch("_warmup_forward_vote", vote_alone)
    patch("_warmup_backward_result", lambda original, stage, received_result: received_result)
    patch("_recv_meta", mirror_gradients)
