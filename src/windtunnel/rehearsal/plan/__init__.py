"""From a model's name and a few choices to an ordinary training script, and a rehearsal of it."""

from windtunnel.rehearsal.plan.draft import Choices, Draft, draft_plan
from windtunnel.rehearsal.plan.rehearsing import check_global_batch, rehearse_plan

__all__ = ["Choices", "Draft", "check_global_batch", "draft_plan", "rehearse_plan"]
