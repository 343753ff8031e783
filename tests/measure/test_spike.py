"""Which update caused a loss spike, against reruns in plain PyTorch."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import trainmem as tm
from trainmem.stats.spikes import find_spike

BEFORE = 60


def loss(model, batch):
    x, y, offset = batch
    return (model(x) - y).square().mean() + offset


def train(model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()


def setting(seed=0, count=32, **options):
    """A learner after 60 updates, the batches that follow, and a probe."""
    torch.manual_seed(seed)
    x = torch.randn(BEFORE + count + 2, 32, 6)
    y = x[..., :3].tanh().sum(-1, keepdim=True) + 0.1 * torch.randn(len(x), 32, 1)
    batches = [[rows, targets, torch.zeros(())] for rows, targets in zip(x, y, strict=True)]
    model = nn.Sequential(nn.Linear(6, 16), nn.GELU(), nn.Linear(16, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 0.03)
    train(model, optimizer, batches[:BEFORE])
    return tm.Learner(model, optimizer, loss=loss, **options), batches[BEFORE:-2], batches[-2:]


def blamed(result):
    return [culprit["update"] for culprit in result.culprits]


@pytest.fixture(scope="module")
def spoiled():
    learner, batches, probe = setting(count=64)
    batches[11][0] *= 50
    batches[7][2] += 1e5  # a far larger loss, which no weight can change
    return tm.spike(learner, batches, probe), learner, batches, probe


def test_the_culprit_is_not_the_largest_loss_and_takes_few_replays(spoiled):
    result = spoiled[0]
    assert blamed(result) == [BEFORE + 12] and result.to_dict()["replays"] <= 12
    first = result.culprits[0]["data"][0]
    assert first["tensor"] == 0 and first["value"] / first["usual"] == pytest.approx(50, rel=0.2)
    assert result.recommendation == "skip" and "skip that batch" in str(result)


def test_each_course_is_that_of_plain_pytorch(spoiled):
    result, learner, batches, probe = spoiled
    for branch, kept in {"go on": batches, "skip": batches[:11] + batches[12:]}.items():
        model, optimizer = copy.deepcopy((learner.model, learner.optimizers[0]))
        train(model, optimizer, kept)
        right = np.mean([loss(model, batch).item() for batch in probe])
        course = result.frame[result.frame["branch"] == branch]
        assert course["held_out"].iloc[-1] == pytest.approx(right, rel=1e-6)


def test_the_second_moment_stays_swollen_for_longest(spoiled):
    assert set(spoiled[0].damage["state"]) == {"weights", "first moment", "second moment"}
    lines = spoiled[0].findings()[-2].method.splitlines()
    updates = {
        line.split(":")[0]: int(line.split("twice in ")[1].split()[0].replace(",", ""))
        for line in lines
        if "twice in" in line
    }
    assert updates["The first moment"] < 100 and updates["The second moment"] > 5000


def test_it_is_saved_loaded_and_drawn(spoiled, tmp_path):
    spoiled[0].save(tmp_path / "run")
    loaded = tm.load(tmp_path / "run")
    assert json.dumps(loaded.to_dict()["culprits"]) == json.dumps(spoiled[0].culprits)
    assert "data:image" in (tmp_path / "run" / "report.html").read_text()


def test_two_culprits_that_each_suffice_are_both_named():
    learner, batches, probe = setting()
    for index in (10, 14):
        batches[index][0] *= 50
    assert blamed(tm.spike(learner, batches, probe)) == [BEFORE + 11, BEFORE + 15]


def test_updates_are_counted_under_accumulation():
    learner, batches, probe = setting(count=64, accumulate=2)
    batches[23][0] *= 50
    assert blamed(tm.spike(learner, batches, probe)) == [BEFORE + 12]


def test_a_jump_in_the_rate_is_no_batchs_fault():
    learner, batches, probe = setting()
    optimizer = learner.optimizers[0]
    jump = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 30 if step >= 12 else 1)
    result = tm.spike(
        tm.Learner(learner.model, optimizer, loss=loss, scheduler=jump), batches, probe
    )
    assert (blamed(result), result.recommendation) == ([], "hold the rate")
    assert f"from 0.03 to 0.9 at update {BEFORE + 13}" in " ".join(str(result).split())


def test_runs_without_a_spike_blame_nothing():
    results = (tm.spike(*setting(seed)).to_dict() for seed in range(40))
    assert sum(result["cause"] != "none" for result in results) <= 2


def test_a_wild_spike_that_fills_the_window_does_not_excuse_a_smaller_one():
    rng = np.random.default_rng(0)
    height = np.interp(np.arange(48), [9, 30], [0, 3])
    held_out, training = 3.3 * np.exp(height + (0.03 + 0.1 * height) * rng.normal(size=(2, 48)))
    spike = find_spike(held_out, training[1:])
    assert spike.threshold < 3.3 and spike.level == pytest.approx(3.3, rel=0.1)


def test_too_few_updates_are_refused():
    with pytest.raises(tm.InputError, match="at least 8 updates, not 5"):
        tm.spike(*setting(count=5))


def test_going_on_is_not_recommended_while_it_leaves_the_steps_small():
    learner, batches, probe = setting()
    batches[11][0] *= 50
    result = tm.spike(learner, batches, probe)
    assert result.recommendation == "skip" and "swollen" in result.findings()[2].detail


def test_the_rows_of_a_bad_batch_are_named_though_its_tensors_look_ordinary():
    learner, batches, probe = setting()
    batches[11][1][[3, 17]] += 30
    (culprit,) = tm.spike(learner, batches, probe).culprits
    assert (culprit["update"], culprit["rows"]["rows"]) == (BEFORE + 12, [3, 17])


def test_a_jump_of_the_training_loss_alone_is_explained_and_needs_no_remedy():
    learner, batches, probe = setting()
    batches[11][2] += 100
    result = tm.spike(learner, batches, probe)
    assert (blamed(result), result.recommendation) == ([BEFORE + 12], "go on")


def test_damage_that_is_not_finite_is_not_ranked():
    learner, batches, probe = setting(count=20)
    batches[11][0][0] = torch.nan
    result = tm.spike(learner, batches, probe)
    assert blamed(result) == [BEFORE + 12] and "Mostly" not in str(result) and result.page().html()


def test_a_result_that_a_release_stored_still_opens():
    result = tm.load(Path(__file__).parents[1] / "results" / "fixtures" / "spike-1")
    assert (blamed(result), result.recommendation) == ([BEFORE + 10], "skip")
    assert "skip that batch" in " ".join(str(result).split()) and result.page().html()
