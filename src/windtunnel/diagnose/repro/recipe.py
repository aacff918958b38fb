"""`--deterministic`: the whole recipe, applied from outside, and its price."""

import itertools
from dataclasses import replace

from windtunnel.core.errors import NoVerdictError
from windtunnel.core.results.repro import Recipe
from windtunnel.diagnose.repro.records import Run
from windtunnel.diagnose.repro.request import Horizon
from windtunnel.diagnose.repro.runner import CUBLAS_WORKSPACE, Conditions, Pin, Runner, needs_cublas_workspace

RECIPE = Conditions(
    pins=frozenset(map(Pin, ("python-global", "numpy-global", "torch-global", "strings", "kernel"))), recipe=True
)
_TIMED = Horizon(steps=200, seconds=20)


def price_recipe(runner: Runner, run: Run) -> Recipe:
    """`run` was made with the recipe. The timed runs take no fingerprints."""
    warn_only = bool(run.notes["refusal"])
    horizon = replace(_TIMED, steps=min(len(run.steps()), _TIMED.steps or 0))
    timed = Conditions(fingerprints=False, horizon=horizon, is_experiment=True)
    without = with_recipe = None
    if len(run.steps()) > 2:
        without = _step_seconds(runner, "timing it without the recipe", timed)
        recipe = replace(timed, pins=RECIPE.pins, recipe=True, warn_only=warn_only)
        with_recipe = _step_seconds(runner, "timing it with the recipe", recipe)
    workspace = CUBLAS_WORKSPACE if needs_cublas_workspace(runner.interpreter) else {}
    return Recipe(
        lines=_lines(has_numpy=run.setup.get("numpy") != "absent", warn_only=warn_only),
        environment={"PYTHONHASHSEED": "0", **workspace},
        step_seconds_without=without,
        step_seconds_with=with_recipe,
        slowdown=with_recipe / without if with_recipe and without else None,
    )


def _step_seconds(runner: Runner, purpose: str, conditions: Conditions) -> float | None:
    try:
        ends = [step["seconds"] for step in runner.run(purpose, conditions).steps()]
    except NoVerdictError:
        return None
    # Other work on the machine only ever adds time, so the quick steps are the true ones.
    seconds = sorted(later - earlier for earlier, later in itertools.pairwise(ends))
    return float(seconds[len(seconds) // 10]) if seconds else None


def _lines(*, has_numpy: bool, warn_only: bool) -> list[str]:
    return [
        "import random, numpy, torch" if has_numpy else "import random, torch",
        "random.seed(0)",
        *(["numpy.random.seed(0)"] if has_numpy else []),
        "torch.manual_seed(0)",
        "torch.use_deterministic_algorithms(True, warn_only=True)  # leaves fused attention non-deterministic"
        if warn_only
        else "torch.use_deterministic_algorithms(True)",
        "torch.backends.cudnn.deterministic = True",
        "torch.backends.cudnn.benchmark = False",
        "# Only to compare cards. TF32 does not make reruns differ, and turning it off costs speed.",
        "torch.backends.cuda.matmul.allow_tf32 = False",
        "torch.backends.cudnn.allow_tf32 = False",
    ]
