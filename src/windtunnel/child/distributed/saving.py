"""Saving a sharded job, where torch checks that the ranks' parts make a whole, as mirrors of one part do not.

Tried on torch 2.10 to 2.14.
"""

from types import SimpleNamespace
from typing import Any

from ..imports import when_imported
from ..patches import Function, wrap


def install() -> None:
    when_imported("torch.distributed.checkpoint.default_planner", _adapt_checkpoints)
    when_imported("torch.distributed.fsdp._optim_utils", _adapt_optimizer_state)


def _adapt_checkpoints(module: Any) -> None:
    def plan_own_part(original: Function, planner: Any, all_plans: list[Any]) -> Any:
        """torch would take equal plans for replicas, and share out this rank's part among them."""
        plans, metadata = original(planner, all_plans[:1])
        return plans * len(all_plans), metadata

    wrap(module, "DefaultSavePlanner.create_global_plan", plan_own_part)
    wrap(module, "_validate_global_plan", lambda original, *_: original([], SimpleNamespace(state_dict_metadata={})))


def _adapt_optimizer_state(module: Any) -> None:
    def with_others_keys(original: Function, keys: Any, own: Any, infos: Any, *args: Any, **kwargs: Any) -> Any:
        """Under FSDP 1 a rank has state only for the parameters that lie in its shard."""
        trained = [
            module._OptimStateKey((name,), True)
            for name, info in infos.items()
            if name in info.param_indices and info.param_requires_grad[info.param_indices[name]]
        ]
        return original(sorted({*keys, *trained}) if keys else keys, own, infos, *args, **kwargs)

    wrap(module, "_convert_state_with_orig_params", with_others_keys)
