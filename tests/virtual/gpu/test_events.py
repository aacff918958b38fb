"""The event layer, and the steps that are found from it."""

import io

import pytest
import torch

from windtunnel.child import events
from windtunnel.child.events import Order
from windtunnel.child.steps.counting import StepTracker
from windtunnel.core.trace.entries import StepEnds


def layer(log, name):
    def around(proceed, *args):
        log.append(f"enter {name}")
        result = proceed(*args)
        log.append(f"leave {name}")
        return result

    return around


def test_subscribers_go_by_their_order_and_not_by_when_they_came():
    event, log = events.Event(lambda *_: None), []
    event.around(layer(log, "device"), Order.DEVICE)
    event.after(lambda *_: log.append("stop"), Order.STOP)
    event.after(lambda subject, result: log.append(f"saw {result}"))
    event.before(lambda subject, _: log.append(f"asked {subject}"))
    event.around(layer(log, "change"), Order.CHANGE)
    assert event.hooked(abs)(-3) == 3
    assert log == ["enter change", "asked -3", "enter device", "leave device", "saw 3", "stop", "leave change"]


def test_only_an_outermost_call_is_announced_even_after_an_error():
    event, seen = events.Event(lambda *_: None), []
    event.after(lambda subject, _: seen.append(subject))
    countdown = event.hooked(lambda n: 1 / n if n < 2 else countdown(n - 2))
    with pytest.raises(ZeroDivisionError):
        countdown(4)
    countdown(5)
    assert seen == [5]


def test_each_event_fires_once_for_a_step_with_checkpointing(gpu):
    seen = []
    for name in ("forward", "backward", "update", "batch", "save"):
        getattr(events, name).after(lambda *_, name=name: seen.append(name))
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)).cuda()
    # torch hooks a class's step once, and an earlier test may have made an SGD in this process.
    optimizer = type("Fresh", (torch.optim.SGD,), {"step": lambda self: None})(model.parameters(), lr=0.1)
    for batch in torch.utils.data.DataLoader(torch.ones(2, 4), batch_size=2):
        torch.utils.checkpoint.checkpoint(model, batch.cuda().requires_grad_(), use_reentrant=True).sum().backward()
        optimizer.step()
    torch.save(obj=model.state_dict(), f=io.BytesIO())
    assert seen == ["batch", "forward", "backward", "update", "save"]


def test_an_update_that_the_scaler_skips_is_a_step(gpu):
    steps = StepTracker()
    model, scaler = torch.nn.Linear(4, 4), torch.amp.GradScaler("cpu")
    optimizer, before = torch.optim.SGD(model.parameters(), lr=0.1), model.weight.clone()
    for factor in (torch.inf, 0.0):
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(4)).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert torch.equal(model.weight, before)
    assert steps.counter.counts[steps.counter.step] == 2 and steps.counter.step == StepEnds("optimizer")
