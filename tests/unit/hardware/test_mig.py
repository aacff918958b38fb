from itertools import combinations_with_replacement

import pytest

from windtunnel.core.hardware import all_gpus, mig, mig_profiles


def test_profiles_are_listed(cli):
    slices = cli("gpus", "a100-40gb", "--mig", "--json").json["mig_slices"]
    assert (slices[4]["gpu"]["id"], slices[4]["profile"]["starts"]) == ("a100-sxm-40gb:3g.20gb", [0, 4])
    assert "7g.80gb" in cli("gpus", "h100:1g.10gb", "--mig").stdout


@pytest.mark.parametrize(
    ("layout", "placed"),
    [
        ("3g.40gb,3g.40gb", "3g.40gb:0,3g.40gb:4"),
        ("9, 5", "4g.40gb:0,3g.40gb:4"),
        ("2G.20GB 2g.20gb MIG 3g.40gb", "3g.40gb:4,2g.20gb:0,2g.20gb:2"),
    ],
)
def test_a_layout_that_fits_gets_its_commands(cli, layout, placed):
    outcome = cli("gpus", "a100", "--mig-layout", layout)
    assert (outcome.status, f"sudo nvidia-smi mig -i 0 -cgi {placed} -C\n" in outcome.stdout) == (0, True)


@pytest.mark.parametrize(
    ("layout", "said"),
    [("3g.40gb,3g.40gb,1g.10gb", "9 memory slices"), ("4g.40gb,4g.40gb", "8 compute slices"), ("20,20", "allows 1")],
)
def test_a_layout_that_does_not_fit_says_why(cli, layout, said):
    outcome = cli("gpus", "a100", "--mig-layout", layout, "--json")
    assert (outcome.status, outcome.json["mig_layout"]["commands"]) == (1, [])
    assert said in outcome.json["findings"][0]["message"]


def test_assumed_placements_are_named(cli):
    findings = cli("gpus", "h200", "--mig-layout", "3g.71gb", "--json").json["findings"]
    assert [finding["code"] for finding in findings] == ["mig-placements-assumed"]


@pytest.mark.parametrize(
    "words", [["--mig"], ["t4", "--mig"], ["a100", "--mig-layout", "3g.20gb"], ["a100", "--mig-layout", ""]]
)
def test_an_unusable_request_is_refused(cli, words):
    assert cli("gpus", *words).status == 2


def test_placed_instances_never_overlap_or_leave_the_card():
    for card in filter(mig_profiles, all_gpus()):
        for wanted in combinations_with_replacement(mig_profiles(card), 3):
            if not mig.exceeded_limit(card, wanted):
                placed = zip(wanted, mig.place(wanted), strict=True)
                used = [start + offset for profile, start in placed for offset in range(profile.memory_slices)]
                assert len(set(used)) == len(used) and max(used) < mig_profiles(card)[-1].memory_slices


@pytest.mark.parametrize(
    "layout",
    ["2x3g.40gb", "3g.40gb \u00d7 2", "3g.40gb + 3g.40gb", '["3g.40gb", "3g.40gb"]', "mig-3g.40 GB;3g,40gb", "9:0,9:4"],
)
def test_a_layout_is_read_as_people_write_it(cli, layout):
    assert "-cgi 3g.40gb:0,3g.40gb:4 -C" in cli("gpus", "a100", "--mig-layout", layout).stdout


def test_a_position_that_is_given_is_kept(cli):
    assert "-cgi 3g.40gb:4 -C" in cli("gpus", "a100", "--mig-layout", "3g.40gb:4").stdout
    assert [cli("gpus", "a100", "--mig-layout", layout).status for layout in ("9:0,9:0", "9:1")] == [1, 2]


def test_a_layout_says_what_each_user_gets_and_how_to_try_a_job_on_it(cli):
    shown = " ".join(cli("gpus", "a100-40gb", "--mig-layout", "3g.20gb,3g.20gb").stdout.split())
    assert "3g.20gb ~19.5 42 39% 50%" in shown
    assert "4g.20gb,3g.20gb uses more" in shown
    assert shown.endswith("windtunnel run --gpu a100-sxm-40gb:3g.20gb SCRIPT")


def test_a_profile_that_came_with_a_later_driver_says_so(cli):
    findings = cli("gpus", "a100-40gb", "--mig-layout", "1g.10gb", "--json").json["findings"]
    assert [finding["message"] for finding in findings] == ["1g.10gb needs driver 525 or newer."]


def test_the_split_that_is_suggested_for_two_users_fits(cli):
    for card in filter(mig_profiles, all_gpus()):
        suggested = cli("gpus", card.id, "--mig").stdout.splitlines()[-1].split()[1:]
        assert len(cli(*suggested, "--json").json["mig_layout"]["instances"]) == 2


@pytest.mark.parametrize("words", [[], ["a100", "--mig"]])
def test_a_narrow_terminal_loses_no_figure(cli, monkeypatch, words):
    wide = cli("gpus", *words).stdout
    monkeypatch.setenv("COLUMNS", "60")
    narrow = cli("gpus", *words).stdout
    assert set(narrow.split()) == set(wide.split())
    assert max(len(line) for line in narrow.splitlines() if "windtunnel" not in line) <= 60
