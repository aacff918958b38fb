"""`windtunnel plan`."""

from functools import partial
from typing import Annotated

import typer

from windtunnel.cli.answer import invocation
from windtunnel.cli.options.groups import with_option_groups
from windtunnel.cli.options.plan import PlanOptions
from windtunnel.cli.options.rehearsal import RehearsalOptions
from windtunnel.cli.suggestions.rehearsals import after_plan
from windtunnel.core.errors import InputError
from windtunnel.rehearsal.plan import check_global_batch, draft_plan, rehearse_plan
from windtunnel.rehearsal.policy import read_policy
from windtunnel.rehearsal.world import make_world
from windtunnel.render.terminal import print_error
from windtunnel.render.waiting import spinning


@with_option_groups
def plan(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A Hub id, a folder, a config.json or a timm name.", show_default=False),
    ],
    job: PlanOptions,
    options: RehearsalOptions,
    print_script: Annotated[
        bool, typer.Option("--print-script", help="Print the script, and rehearse nothing.")
    ] = False,
) -> None:
    """Say whether a model's training fits, before there is a script for it.

    Example: windtunnel plan openai-community/gpt2 --gpu l4 --seq 1024

    It rehearses an ordinary script of ours, and downloads nothing but the model's config.
    """
    if print_script and options.as_json:
        raise InputError("Give --print-script or --json, not both.")
    world = make_world(options.gpus, options.gpus_per_node, options.rank)
    if options.comparing.global_batch:
        check_global_batch(options.search)
    with spinning(f"Looking up {model[:60]}"):
        draft = draft_plan(model, job.read(), options.interpreter, world.gpus)
    if print_script:
        print(draft.script, end="")
        return
    draft.check_libraries(options.interpreter)
    _warn_of_length(options)
    policy = read_policy(None, options.fail_on, options.ignore)
    rehearse = partial(options.rehearse, world=world, output="none")
    report, rehearsed = rehearse_plan(draft, options.search, policy, rehearse)
    typed = invocation.get().line
    options.answer(report, rehearsed, typed, after_plan(report, typed))


def _warn_of_length(options: RehearsalOptions) -> None:
    """The report says so too, but a comparison takes minutes to get there."""
    length, money = options.length, options.money
    if (money.deadline or money.budget or length.epochs) and length.tokens is None and length.total_steps is None:
        print_error("A plan has no data, so its totals and limits need --tokens or --total-steps. Going on without.")
