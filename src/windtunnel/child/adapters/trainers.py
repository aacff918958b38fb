"""Fast-forwarding the loops of transformers and Lightning."""

import inspect
import sys
from functools import partial
from typing import Any

import torch

from ..fastforward.control import FastForward, Loop
from ..imports import wrap_on_import
from ..patches import Function


def install(fast_forward: FastForward) -> None:
    callbacks = partial(wrap_on_import, "transformers.trainer_callback")
    callbacks("DefaultFlowCallback.on_step_end", partial(_on_step_end, fast_forward))
    callbacks("DefaultFlowCallback.on_epoch_end", partial(_on_epoch_end, fast_forward))
    generation = partial(wrap_on_import, "transformers.generation.utils")
    under_way: list[tuple[Loop, Any]] = []
    generation("GenerationMixin.generate", partial(_generate, fast_forward, under_way))
    generation("StoppingCriteriaList.__call__", partial(_is_done, fast_forward, under_way))
    generation("GenerationMixin._update_finished_beams", _finish_no_beam, required=False)
    generation("GenerationMixin._beam_search_has_unfinished_sequences", _has_open_beams, required=False)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        loop = f"{package}.loops.training_epoch_loop"
        wrap_on_import(loop, "_TrainingEpochLoop._should_check_val_fx", partial(_should_validate, fast_forward))


# transformers (tried on 4.46 and 5.27): Trainer evaluates and saves early, and `generate` reaches its full length.


def _on_step_end(fast_forward: FastForward, original: Function, flow: Any, args: Any, *rest: Any, **more: Any) -> Any:
    fast_forward.expect(evaluation=args.eval_strategy != "no", saving=args.save_strategy != "no")
    return original(flow, args, *rest, **more)


def _on_epoch_end(fast_forward: FastForward, original: Function, flow: Any, args: Any, *rest: Any, **more: Any) -> Any:
    """The epoch that was cut short stands for the last, and for every step at which Trainer evaluates or saves."""
    control = original(flow, args, *rest, **more)
    if fast_forward.has_begun:
        control.should_evaluate = args.eval_strategy != "no"
        control.should_save |= args.save_strategy == "steps"
        control.should_training_stop = True
    return control


def _generate(
    fast_forward: FastForward, under_way: list[Any], original: Function, model: Any, *args: Any, **more: Any
) -> Any:
    under_way.append((Loop(fast_forward.gpu, "generation"), model.config))
    fast_forward.generations += 1
    try:
        return original(model, *args, **more)
    finally:
        fast_forward.generations -= 1
        under_way.pop()


def _is_done(
    fast_forward: FastForward,
    under_way: list[Any],
    original: Function,
    criteria: Any,
    input_ids: Any,
    *args: Any,
    **more: Any,
) -> Any:
    is_done = original(criteria, input_ids, *args, **more)
    if under_way and fast_forward.may_shorten_generation and criteria.max_length:
        (loop, config), length = under_way[-1], input_ids.shape[-1]
        left = criteria.max_length - length
        if loop.can_end(left, _growing_share(config, length, left)):
            return torch.ones_like(is_done)
    return is_done


def _finish_no_beam(original: Function, model: Any, *args: Any, **more: Any) -> Any:
    """The best beams are chosen by made-up scores, which would pick ones that ended at their first token."""
    given = inspect.signature(original).bind(model, *args, **more).arguments
    scores, kept = original(model, *args, **more)[1], slice(given["num_beams"])
    sequences, indices = (given[f"topk_running_{name}"][:, kept] for name in ("sequences", "beam_indices"))
    return sequences, scores, indices, given["is_sent_finished"]


def _has_open_beams(original: Function, model: Any, *args: Any, **more: Any) -> Any:
    """As other generation does, it runs to its length limit. The original is a static method."""
    return ~inspect.signature(original).bind(*args, **more).arguments["next_token_hits_stopping_criteria"].all()


def _growing_share(config: Any, length: int, left: int) -> float:
    """The cache of a layer with a sliding window stops growing at the window's length."""
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    window = getattr(config, "sliding_window", None)
    if not window or length >= window or not hasattr(sys.modules["transformers.cache_utils"], "DynamicLayer"):
        return 1
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    sliding = kinds.count("sliding_attention") / len(kinds)
    return float(1 - sliding + sliding * min((window - length) / max(left, 1), 1))


# Lightning (tried on 2.6): it validates at a batch's number, which an epoch that is cut short never reaches.


def _should_validate(fast_forward: FastForward, original: Function, loop: Any, *args: Any, **more: Any) -> Any:
    trainer = loop.trainer
    fast_forward.expect(evaluation=trainer.enable_validation, saving=trainer.checkpoint_callback)
    if fast_forward.has_begun and fast_forward.loaders.has_given_all and trainer.enable_validation:
        return True
    return original(loop, *args, **more)
