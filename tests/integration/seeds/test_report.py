import io

import msgspec
import pytest
from rich.console import Console

from windtunnel.core.results.seeds import SeedRun, SeedsReport, Versus
from windtunnel.diagnose.seeds.statistics import compare, summarise
from windtunnel.render.seeds import show_latex, show_markdown, show_seeds

BASELINE = [0.310, 0.325, 0.298, 0.317, 0.305]


def fields_of(values):
    runs = [SeedRun(seed=seed, status="nan" if v is None else "ok", value=v) for seed, v in enumerate(values)]
    return msgspec.structs.asdict(summarise(runs))


def shown(show, values, versus=None):
    report = SeedsReport(
        **fields_of(values),
        metric="val_loss",
        pick="last",
        seeding="placeholder",
        versus=versus and Versus(**fields_of(versus), arguments=["--drop", "5%|x"]),
        comparison=versus and compare([pair for pair in zip(values, versus, strict=True) if None not in pair]),
        study="study",
        python="python",
    )
    console = Console(file=io.StringIO(), width=200)
    show(console, report)
    return console.file.getvalue()


@pytest.mark.parametrize(
    ("values", "figures"),
    [
        (BASELINE, "0.311 ± 0.010 over 5 seeds; 95% interval of the mean 0.298 to 0.324"),
        ([12345.0, 13456.0, 12999.0], "12930 ± 560 over"),
        ([1.1e-9, 1.3e-9, 1.25e-9], "1.22e-09 ± 1.0e-10 over"),
        ([-0.1001, 0.1], "0.00 ± 0.14 over"),
        ([0.5, 0.5], "0.5 ± 0 over"),
        ([1.0, None, 2.0], "1.50 ± 0.71 over only 2 of 3 seeds"),
        ([None, None], "no run gave a value"),
    ],
)
def test_figures_have_the_digits_that_the_spread_allows(values, figures):
    assert shown(show_seeds, values).startswith(f"val_loss: {figures}")


@pytest.mark.parametrize(
    ("versus", "words"),
    [
        (
            [0.29, 0.30, 0.28, 0.30, 0.28],
            ["The difference is beyond seed noise: val_loss is 0.0210 lower", "p < 0.001"],
        ),
        ([0.31, 0.31, 0.30, 0.31, 0.31], ["within seed noise", "does not show them equal", "about 59 seeds in all"]),
        ([0.29, 0.30, 0.28, 0.30, None], ["Leaving out 1 of 5 seeds, which could reverse it"]),
        ([0.29, None, None, None, None], ["No verdict"]),
    ],
)
def test_a_comparison_is_said_in_words(versus, words):
    text = shown(show_seeds, BASELINE, versus)
    assert [phrase for phrase in words if phrase not in text] == []


def test_the_forms_for_a_paper_escape_names_and_own_up_to_missing_runs():
    versus = [0.29, 0.30, 0.28, 0.30, None]
    markdown, latex = shown(show_markdown, BASELINE, versus), shown(show_latex, BASELINE, versus)
    assert r"| Setting | val\_loss | 95% CI | Seeds |" in markdown
    assert r"| --drop '5%\|x' | 0.2925 ± 0.0096 | [0.2773, 0.3077] | 4 of 5 |" in markdown
    assert r"Baseline & $0.311 \pm 0.010$ & $[0.298, 0.324]$ & 5 \\" in latex
    assert r"-{}-drop '5\%\textbar{}x' &" in latex
    assert all("Runs left out: 1 diverged." in form for form in (markdown, latex))
    assert r"$1.22 \times 10^{-9} \pm 1.0 \times 10^{-10}$" in shown(show_latex, [1.1e-9, 1.3e-9, 1.25e-9])
