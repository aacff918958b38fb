"""What is said of the ranks, on constructed traces."""

import pytest

from windtunnel.analysis.memory import assess_memory
from windtunnel.core.errors import NoVerdictError
from windtunnel.core.hardware import find_gpu
from windtunnel.core.trace.entries import Alloc, Collective, End, Message, NcclMemory, StepEnds
from windtunnel.core.trace.shared import Context, Group
from windtunnel.core.trace.trace import Trace
from windtunnel.core.world import make_world
from windtunnel.rehearsal import Setup, settling
from windtunnel.rehearsal.attempt import Attempt
from windtunnel.rehearsal.report.ranks import describe_ranks, world_findings

HERE = Context(0, "forward", "", None)
EVERYONE = Group(list(range(8)), 8)
TENSOR = Alloc(HERE, 1, 1 << 30)


def three_steps(*collectives):
    step = [*(Collective(HERE, kind, size, EVERYONE) for kind, size in collectives), StepEnds("optimizer")]
    return Attempt(Trace([TENSOR, *step * 3]), None)


@pytest.mark.parametrize(
    ("collectives", "codes"),
    [
        ([], ["ranks-unused"]),
        ([("all_reduce", 4), ("barrier", 0)], ["gradients-not-shared"]),
        ([("all_reduce", 1 << 20)], []),
        ([("send", 1 << 20)], ["ranks-differ"]),
    ],
)
def test_ranks_that_do_not_work_together_or_alike_are_pointed_out(collectives, codes):
    assert [each.code for each in world_findings(three_steps(*collectives), make_world(8), is_complete=True)] == codes


def test_a_steps_traffic_is_summed_by_kind():
    ranks = describe_ranks(three_steps(("all_gather", 10), ("all_reduce", 25), ("all_gather", 20)), make_world(8))
    assert [(each.operation, each.count, each.size_bytes) for each in ranks.collectives] == [
        ("all_gather", 2, 30),
        ("all_reduce", 1, 25),
    ]


def test_nccls_buffers_count_against_the_card_but_not_as_reserved():
    seen, gpu = three_steps(), find_gpu("h100")
    without, with_ = (assess_memory(Trace([*seen.trace, *more]), gpu) for more in ([], [NcclMemory(1 << 29)]))
    assert with_.peak_reserved_bytes == without.peak_reserved_bytes
    assert with_.needed_bytes - without.needed_bytes == with_.peak_process_bytes - without.peak_process_bytes == 1 << 29


def rehearse_chain(monkeypatch, asked, sender_of):
    """Each rank waits for its sender's message, then sends its own. Returns the ranks in the order rehearsed."""
    order = []

    def attempt(setup, output, errors_to_raise):
        number, sender = setup.world.rank, sender_of(setup.world.rank)
        order.append(number)
        if sender is not None and f"from {sender}" not in setup.world.messages:
            return Attempt(Trace([Message(f"from {sender}", sender, None), End("unrehearsable")]), None)
        return Attempt(Trace([TENSOR, Message(f"from {number}", number, "shape"), End("steady")]), None)

    monkeypatch.setattr(settling, "attempt", attempt)
    settling.attempt_with_peers(Setup(job=None, gpu=None, interpreter=None, world=make_world(8, rank=asked)), "none")
    return order


def test_only_the_stages_before_a_rank_are_rehearsed_for_it(monkeypatch):
    assert rehearse_chain(monkeypatch, 0, lambda number: number - 1 if number else None) == [0]
    assert rehearse_chain(monkeypatch, 2, lambda number: number - 1 if number else None) == [2, 1, 0, 1, 2]


def test_ranks_that_wait_for_each_other_are_told_so(monkeypatch):
    with pytest.raises(NoVerdictError, match="Ranks 1 and 0 each wait for the other"):
        rehearse_chain(monkeypatch, 0, lambda number: 1 - number)
