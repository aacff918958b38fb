import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from windtunnel.core.trace.entries import Guess
from windtunnel.core.trace.notes import Simplification


def unknown(*shape):
    return nn.Linear(1, shape[-1], device="cuda")(torch.ones(*shape[:-1], 1, device="cuda"))


def guesses(gpu):
    return [each.kind for each in gpu.trace.all(Guess) if not each.is_health_check]


def test_small_tensors_made_from_known_data_keep_their_values(gpu):
    lengths = torch.tensor([3, 1, 2]).cuda()
    mask = torch.arange(lengths.max().item(), device="cuda") < lengths[:, None]
    mask[1, 1] = True
    assert mask.sum(1).tolist() == [3, 2, 2] and unknown(3, 3, 8)[mask].shape == (7, 8)
    assert lengths.repeat_interleave(lengths).unique().tolist() == [1, 2, 3]
    assert not guesses(gpu)


def test_a_known_tensor_is_forgotten_once_an_unknown_one_is_added_to_it(gpu):
    total = torch.zeros(2, device="cuda")
    total[0] += unknown(1, 1).detach().sum()
    assert total[0].item() > 0 and guesses(gpu) == ["float"]


def test_a_healthy_run_has_no_nan(gpu):
    for x in (unknown(1, 1).sum(), unknown(2048, 2048)):
        assert not torch.isnan(x).any() and not x.isinf().any() and torch.isfinite(x).all()
        assert (~x.isfinite()).sum() == 0 and x[x.isnan()].numel() == 0
        torch.testing.assert_close(torch.isnan(x).sum().item(), 0)
    assert not guesses(gpu)


def test_the_scaler_skips_no_step(gpu):
    model, scaler = nn.Linear(4, 4).cuda(), torch.amp.GradScaler(growth_interval=2)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        scaler.scale(model(unknown(2, 4)).sum()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.state[model.bias]["step"] == 2 and scaler.get_scale() == 2**17


def test_the_loss_falls_and_the_accuracy_rises_so_early_stopping_waits(gpu):
    model, best, accuracies = nn.Linear(4, 10).cuda(), torch.tensor(torch.inf), []
    labels = torch.randint(10, (1000,)).cuda()
    for _ in range(5):
        logits = model(unknown(1000, 4))
        loss = F.cross_entropy(logits, labels)
        loss.backward()
        assert loss < best
        best = loss.detach()
        accuracies.append((logits.argmax(1) == labels).float().mean().item())
    assert accuracies == sorted(set(accuracies)) and 0 < accuracies[0] < accuracies[-1] < 1


@pytest.mark.parametrize("read", [lambda x: x, lambda x: x.item()])
def test_a_loop_that_waits_for_convergence_ends(gpu, read):
    x, rounds = unknown(8, 8).detach(), 0
    while read((x @ x).norm()) > 1e-8:
        rounds += 1
    assert 10 < rounds < 100


def test_a_loop_that_could_never_end_is_given_up(gpu):
    flag = unknown(1, 1).sum() > 5
    with pytest.raises(gpu.GaveUp, match="loop waits"):
        while not flag:
            pass


def test_routing_is_balanced(gpu):
    _, chosen = unknown(64, 8).softmax(-1).topk(2, dim=-1)
    mask = F.one_hot(chosen, 8).permute(2, 1, 0)
    assert [torch.where(each)[0].numel() for each in mask] == [16] * 8
    assert chosen.flatten().bincount(minlength=8).tolist() == [16] * 8
    assert [len(unknown(64, 4)[unknown(64, 4).argmax(1) == expert]) for expert in range(4)] == [16] * 4
    assert "routing" in guesses(gpu) and "shape" not in guesses(gpu)


def test_an_unknown_mask_selects_all_and_is_recorded(gpu):
    x = unknown(100, 3)
    assert x[x[:, 0] < 0].shape == (100, 3) and guesses(gpu) == ["shape"]
    x.detach()[x < 0] = 0
    assert guesses(gpu) == ["shape"]


def test_generation_does_not_end_at_its_first_token(gpu):
    assert not any(torch.multinomial(unknown(1, 50_000).softmax(-1), 1) == 0 for _ in range(20))


def test_a_scaled_loss_scales_back(gpu):
    assert (unknown(1, 1).sum() / 40).item() * 40 == pytest.approx(0.9)


def test_printing_guesses_no_shape(gpu):
    assert "device='cuda:0'" in str(unknown(2000, 2000)) and f"{unknown(1, 1).sum():.1f}" == "0.9"
    assert guesses(gpu) == ["float"]


def test_a_large_model_is_not_initialised_on_the_host(gpu):
    before = psutil.Process().memory_info().rss
    model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(16)))
    for layer in model:
        layer.weight.data.normal_()
        nn.init.trunc_normal_(layer.weight)
    model.bfloat16()
    assert psutil.Process().memory_info().rss - before < 256 << 20
    assert "host-weights-skipped" in {note.kind for note in gpu.trace.all(Simplification)}
    assert model.cuda()(unknown(1, 4096).bfloat16()).shape == (1, 4096)
    assert torch.empty(1 << 20).uniform_(1, 2).min() >= 1, "data is still real"


def test_probabilities_that_reach_the_host_sum_to_one(gpu):
    logits = torch.nn.Linear(4, 7).cuda()(torch.ones(2, 4).cuda())
    for probabilities in (logits.softmax(-1), logits.log_softmax(-1).exp().double()):
        assert probabilities[0].detach().cpu().sum().item() == pytest.approx(1)


def test_the_extremes_of_integers_too_many_to_keep_are_known(gpu):
    count = 3_000_000
    labels = (torch.arange(count) % 47 + 2).cuda()
    assert (labels.min().item(), labels.int().max().item()) == (2, 48)
    assert torch.randint(5, 100, (count,), device="cuda").max().item() == 99
    assert torch.arange(count, device="cuda").max().item() == count - 1
