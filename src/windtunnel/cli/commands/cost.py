"""`windtunnel cost`."""

from functools import partial
from typing import Annotated

from rich.console import Console

from windtunnel.analysis.cost.estimate import estimate
from windtunnel.analysis.cost.question import ask
from windtunnel.analysis.cost.reading import parse_peak
from windtunnel.cli.answer import JsonOption, answer, invocation
from windtunnel.cli.options.cost import CostOptions
from windtunnel.cli.options.gpu import GpuFileOption, GpuOption
from windtunnel.cli.options.groups import Text, option, with_option_groups
from windtunnel.cli.options.page import HtmlOption, check_page_path, write_page
from windtunnel.cli.suggestions.cost import after_cost
from windtunnel.core.hardware.choice import choose_gpu
from windtunnel.core.results.cost import CostReport
from windtunnel.core.units.counts import parse_count, parse_flops, parse_share, read_option
from windtunnel.render.cost import show_cost
from windtunnel.render.next_steps import print_next

_work, _hardware = partial(option, "Work"), partial(option, "Hardware")


@with_option_groups
def cost(
    *,
    flops: Annotated[Text, _work("N", "Operations in all, such as 5.88e23.")] = None,
    params: Annotated[Text, _work("N", "Parameters that each token uses, such as 7B.")] = None,
    tokens: Annotated[Text, _work("N", "Tokens in all, such as 1.4T.")] = None,
    gpu: GpuOption = None,
    gpu_file: GpuFileOption = None,
    gpus: Annotated[Text, _hardware("N", "How many. Default: the fewest that meet --deadline, else 1.")] = None,
    precision: Annotated[Text, _hardware("NAME", "Chooses the card's peak. Default: bf16, where it has it.")] = None,
    peak_tflops: Annotated[Text, _hardware("N", "One GPU's dense peak, in place of the card's.")] = None,
    mfu: Annotated[Text, _hardware("%", "The share of the peak that training reaches. Default: 40%.")] = None,
    money: CostOptions,
    as_json: JsonOption = False,
    html: HtmlOption = None,
) -> None:
    """Work out the time and cost of a training run from its size, with no script.

    Example: windtunnel cost --params 7B --tokens 1T --gpu h100 --gpus 64

    Leave out --gpus to find how many meet --deadline, or --tokens to find how many --budget buys.
    """
    check_page_path(html)
    question = ask(
        flops=read_option("--flops", flops, parse_flops),
        params=read_option("--params", params, parse_count),
        tokens=read_option("--tokens", tokens, parse_count),
        gpu=None if gpu is None and gpu_file is None else choose_gpu(gpu, gpu_file),
        gpu_count=read_option("--gpus", gpus, parse_count),
        precision=precision,
        peak_tflops=read_option("--peak-tflops", peak_tflops, parse_peak),
        mfu=read_option("--mfu", mfu, parse_share),
        terms=money.read(),
    )
    report, typed = estimate(question), invocation.get().line

    def show(console: Console, report: CostReport) -> None:
        show_cost(console, report)
        print_next(console, *after_cost(report, typed))

    answer("cost", report, show, as_json=as_json, files=[partial(write_page, html, report, typed)])
