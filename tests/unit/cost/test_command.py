import subprocess
import sys

import pytest
from pytest import approx

DAY = 86400
LARGE = "--flops 5.88e23 --peak-tflops 989 --mfu 40% --price 2.5"
ALL_EXTRAS = (
    "--checkpoint-time 1m --failure-every typical --validation 3% --data-stalls 5h --idle 1d --storage 2k/month "
    "--network 1% --discount 30% --margin 10%"
)


@pytest.fixture
def cost(cli):
    return lambda words: cli("cost", "--json", *words.split())


def codes(outcome):
    return [finding["code"] for finding in outcome.json["findings"]]


def test_gives_time_and_cost_and_adds_nothing(cost):
    report = cost(f"{LARGE} --gpus 1024").json
    assert report["total_seconds"] == approx(16.8 * DAY, rel=1e-3)
    assert (report["total"], report["currency"]) == (approx(1_032_000, rel=1e-3), "USD")
    assert report["gpu_hours"] == approx(report["total"] / 2.5)
    assert [line["name"] for line in report["lines"]] == ["training"]


def test_twice_the_gpus_halve_the_time_and_leave_the_cost(cost):
    one, two = (cost(f"{LARGE} --gpus {count}").json for count in (1024, 2048))
    assert (two["total_seconds"], two["total"]) == approx((one["total_seconds"] / 2, one["total"]))


def test_the_first_line_is_the_answer(cli):
    typed = "--flops", "5,88e23", "--gpus", "1.024", "--peak-tflops", "989", "--mfu", "40 %", "--price", "2,5 $"
    assert cli("cost", *typed).stdout.splitlines()[0] == "16.8 days on 1,024 GPUs, for $1,032,000."


def test_shows_what_other_utilisations_would_do(cost):
    report = cost(f"{LARGE} --gpus 1024 --mfu 42%").json
    assert [each["mfu"] for each in report["by_mfu"]] == [0.35, 0.4, 0.42, 0.45, 0.5, 0.55]
    assert all(each["total"] * each["mfu"] == approx(report["total"] * 0.42) for each in report["by_mfu"])


@pytest.mark.parametrize(
    ("card", "peak"),
    [
        ("a100", 312),
        ("h100", 989.4),
        ("h100-pcie", 756),
        ("v100", 125),
        ("p100", 9.34),
        ("h100 --precision FP8", 1978.9),
    ],
)
def test_takes_the_cards_dense_peak(cost, card, peak):
    report = cost(f"--params 7B --tokens 1.4T --gpu {card}").json
    assert report["total_seconds"] == approx(6 * 7e9 * 1.4e12 / (0.4 * peak * 1e12))


@pytest.mark.parametrize("extras", ["", ALL_EXTRAS])
def test_finds_the_fewest_gpus_for_a_deadline(cost, extras):
    found = cost(f"{LARGE} --deadline 30d {extras}")
    count = found.json["gpu_count"]
    assert (found.status, found.json["solved_for"]) == (0, ["gpu_count"])
    assert found.json["total_seconds"] <= 30 * DAY
    fewer = cost(f"{LARGE} --deadline 30d --gpus {count - 1} {extras}")
    assert (fewer.status, codes(fewer)) == (1, ["over-deadline"])
    assert f"{count:,} GPUs" in fewer.json["findings"][0]["fix"]


@pytest.mark.parametrize("extras", ["", ALL_EXTRAS])
def test_finds_the_tokens_that_a_budget_buys(cost, extras):
    job = f"--params 7B --gpus 64 --price 2 {extras}"
    found = cost(f"{job} --budget $50k")
    assert found.status == 0
    assert cost(f"{job} --tokens {found.json['tokens']:.0f}").json["total"] == approx(50_000)


def test_solves_for_work_and_gpus_together(cost):
    report = cost("--params 1B --budget 2400 --price 1 --deadline 25h").json
    assert (report["gpu_count"], report["total"]) == (approx(96, abs=1), approx(2400))


def test_over_budget_says_what_the_budget_buys(cost):
    outcome = cost("--params 1B --tokens 600B --peak-tflops 1000 --mfu 50% --price 1 --budget 1000")
    assert (outcome.status, codes(outcome)) == (1, ["over-budget"])
    assert "300B tokens, 50%" in outcome.json["findings"][0]["fix"]


@pytest.mark.parametrize(
    ("words", "code"),
    [
        (f"{LARGE} --deadline 1h --validation 2h", "no-solution"),
        ("--params 1B --budget 100 --storage 200", "no-solution"),
        (f"{LARGE} --failure-every 1h", "never-finishes"),
    ],
)
def test_what_cannot_be_done_has_no_totals(cost, cli, words, code):
    outcome = cost(words)
    assert (outcome.status, codes(outcome), outcome.json["total"]) == (1, [code], None)
    assert cli("cost", *words.split()).stdout.startswith("It cannot be done.")


def test_each_extra_has_its_line_and_the_lines_add_up(cost, cli):
    words = f"{LARGE} --gpus 1024 {ALL_EXTRAS}"
    report = cost(words).json
    assert len({line["name"] for line in report["lines"]}) == 10
    for total, part in (("total", "amount"), ("total_seconds", "seconds"), ("gpu_hours", "gpu_hours")):
        assert report[total] == approx(sum(line[part] for line in report["lines"]))
    assert "the best interval" in cli("cost", *words.split()).stdout


def test_without_a_price_there_is_still_a_time(cost):
    report = cost("--flops 1e20 --peak-tflops 100 --storage 50").json
    assert (report["total"], report["total_seconds"]) == (None, approx(2.5e6))


def test_keeps_the_users_currency(cost):
    assert cost("--flops 1e20 --price 2 --budget 9000€").json["currency"] == "EUR"


@pytest.mark.parametrize(
    ("words", "code"),
    [
        ("--flops 1e20 --peak-tflops 1979", "sparse-peak"),
        ("--flops 1e20 --peak-tflops 624", "sparse-peak"),
        ("--flops 1e20 --mfu 95%", "mfu-unlikely"),
        ("--params 7 --tokens 1T", "count-unlikely"),
        ("--params 70B --tokens 1T --gpus 8", "too-few-gpus"),
        ("--flops 1e20 --spot", "spot-loss-not-counted"),
    ],
)
def test_points_out_the_usual_slips(cost, words, code):
    outcome = cost(words)
    assert (outcome.status, codes(outcome)) == (0, [code])


@pytest.mark.parametrize(
    "option",
    [
        *("--flops", "--params", "--gpus", "--peak-tflops", "--mfu", "--price", "--deadline", "--budget"),
        *("--checkpoint-time", "--failure-every", "--validation", "--idle", "--storage", "--discount", "--margin"),
    ],
)
def test_a_bad_number_names_its_option(cost, option):
    outcome = cost(f"--flops 1e20 {option}=-1")
    assert outcome.status == 2
    assert outcome.json["error"]["message"].startswith(f"{option}: ")


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("--params 7B", "how much work"),
        ("--flops 1e20 --params 7B --tokens 1T", "not all three"),
        ("--flops 1e20 --gpu v100 --precision bf16", "has no bf16"),
        ("--flops 1e20 --peak-tflops 100 --budget 5", "needs a price"),
        ("--flops 1e20 --budget 5€", "Give --price in EUR"),
        ("--flops 1e20 --price $2 --budget 5€", "Give all in one"),
        ("--flops 1e20 --checkpoint-time 30s", "needs --checkpoint-every"),
        ("--flops 1e20 --restart-time 30s", "needs --failure-every"),
        ("--flops 1e20 --validation 5", "needs a unit"),
        ("--flops 1e20 --price 2 --price 3", "two prices"),
    ],
)
def test_refuses_contradictions(cost, words, reason):
    outcome = cost(words)
    assert outcome.status == 2
    assert reason in outcome.json["error"]["message"]


def test_needs_neither_torch_nor_scipy():
    program = (
        "import sys; sys.modules.update(torch=None, scipy=None, gpuhunt=None); from windtunnel.cli import main; "
        "sys.exit(main('cost --flops 1e22 --deadline 3d --failure-every 8h --checkpoint-time 1m'.split()))"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 0


@pytest.mark.parametrize(("every", "code", "status"), [("30d", "no-checkpoints", 0), ("8h", "never-finishes", 1)])
def test_failures_without_checkpoints_ask_for_them(cli, every, code, status):
    outcome = cli("cost", "--json", "--params=7B", "--tokens=1T", "--gpus=64", "--failure-every", every)
    (finding,) = outcome.json["findings"]
    assert (finding["code"], outcome.status) == (code, status) and "--checkpoint-time" in finding["fix"]


def test_a_deadline_is_met_by_no_fewer_gpus_than_hold_the_model(cli):
    report = cli("cost", "--json", "--params=70B", "--tokens=1B", "--deadline=30d").json
    assert (report["gpu_count"], report["findings"]) == (14, [])


def test_fp8_is_not_taken_to_halve_the_bill_in_silence(cli):
    findings = cli("cost", "--json", "--flops=1e22", "--precision=fp8").json["findings"]
    assert [each["code"] for each in findings] == ["mfu-unlikely"]


def test_the_range_is_the_same_job_at_the_providers_prices(cli):
    job = "cost", "--json", "--flops=1e22", "--storage=500"
    report = cli(*job).json
    at_each = [cli(*job, f"--price={rate:.6f}").json["total"] for rate in report["price"]["per_gpu_hour_range"]]
    assert report["total_by_provider"] == pytest.approx(at_each) and at_each[0] < report["total"] < at_each[1]


def test_thousandths_are_not_taken_for_thousands(cli):
    refused = cli("cost", "--flops=1e20", "--peak-tflops=8.141")
    assert refused.status == 2 and "8.1410 or 8141" in refused.stderr
    peaks = [cli("cost", "--json", "--flops=1e20", "--peak-tflops", each).json for each in ("1.979", "1.979 PFLOPS")]
    assert [each["peak_tflops"] for each in peaks] == [1979, 1979]
    bills = [cli("cost", "--json", "--flops=1e22", "--storage", each).json for each in ("1.500/month", "1500/month")]
    assert bills[0]["total"] == bills[1]["total"]
