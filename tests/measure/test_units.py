"""Answers come in the user's units, and their headlines do not mislead."""

import math

import pytest
import torch
import toys
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, TensorDataset

import trainmem as tm

X = torch.randn(2400, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
ROWS = TensorDataset(X[:2000], X[:2000, :3].argmax(1))
PROBE = [(X[2000:], X[2000:, :3].argmax(1))]
CARRY = {"conditions": "carry", "metrics": ["tv"]}


def said(result):
    return " ".join(str(result).split())


def with_momentum(beta, **options):
    return toys.trained(optimizer=lambda p: torch.optim.SGD(p, 0.01 * (1 - beta), beta), **options)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_half_life_counts_updates(accumulate):
    histories = tm.histories.rows(ROWS, b_steps=12 * accumulate)
    learner = with_momentum(0.8, accumulate=accumulate)
    result = tm.memory_curve(learner, histories, PROBE, repeats=2, **CARRY)
    assert result.half_life == pytest.approx(math.log(0.5) / math.log(0.8), rel=0.1)


def test_default_histories_span_whole_updates():
    learner = with_momentum(0.9, accumulate=4)
    result = tm.attribute(learner, tm.histories.rows(ROWS), PROBE, repeats=3, metrics=["tv"])
    assert "optimizer +0.0" in said(result) and "gradients" not in result.findings()[0].answer


def test_half_lives_are_compared():
    histories = tm.histories.rows(ROWS, b_steps=16)
    curves = {
        str(beta): tm.memory_curve(with_momentum(beta), histories, PROBE, repeats=3, **CARRY)
        for beta in (0.7, 0.9)
    }
    comparison = tm.compare(curves)
    gap = math.log(0.5) / math.log(0.9) - math.log(0.5) / math.log(0.7)
    assert toys.line(comparison.contrasts, condition="half-life")["mean"] == pytest.approx(gap, 0.1)
    assert "lag" in [axes.get_xlabel() for axes in comparison.plot().axes]


def test_two_time_scales_are_named():
    def histories(rng):
        first, *later = tm.histories.batches(ROWS, steps=61)(rng)
        return [first], [(*first, 60.0)], later

    def weighted(model, batch):
        return toys.loss(model, batch) * (batch[2] if len(batch) > 2 else 1)

    learner = toys.trained(optimizer=lambda p: torch.optim.AdamW(p, 0.01), loss=weighted)
    for batch in toys.batches(100):
        toys.step(learner.model, learner.optimizers[0], batch)
    result = tm.memory_curve(learner, histories, PROBE, repeats=2, engine="loop", **CARRY)
    assert "two time scales" in said(result) and "At lag 59" in said(result)


def test_a_restarted_warm_up_is_not_harmless_within_the_horizon():
    trained = toys.trained(optimizer=toys.adamw)
    schedule = LambdaLR(optimizer := trained.optimizers[0], lambda step: min(1, (step + 1) / 50))
    for batch in toys.batches(60):
        toys.step(trained.model, optimizer, batch)
        schedule.step()
    learner = tm.Learner(trained.model, optimizer, scheduler=schedule)
    batches = tm.histories.batches(ROWS, steps=5)
    result = tm.impact(learner, batches, PROBE, changes=["schedule restarted"], margin=1.0)
    assert result.verdicts["effect"].tolist() == ["unclear"] and "paid for later" in said(result)


def test_on_a_tie_in_bytes_the_smaller_change_is_recommended():
    learner = toys.trained(model=lambda: toys.mlp().float(), optimizer=toys.adamw)
    loader = DataLoader(TensorDataset(X[:96].float(), ROWS.tensors[1][:96]), 16)
    changes = ["first moment dropped", "optimizer in bf16"]
    result = tm.impact(learner, loader, toys.PROBE32, changes=changes, margin=5.0, repeats=4)
    assert result.verdicts["bytes_saved"].nunique() == 1
    assert result.recommendation == "optimizer in bf16"


def test_a_schedule_is_checked_against_the_file(tmp_path):
    def decay(length):
        return lambda optimizer: LambdaLR(optimizer, lambda step: 1 - step / length)

    learner = toys.trained()
    schedule = decay(100)(optimizer := learner.optimizers[0])
    for batch in toys.batches(10):
        toys.step(learner.model, optimizer, batch)
        schedule.step()
    parts = {"model": learner.model, "optimizer": optimizer, "scheduler": schedule}
    torch.save({name: part.state_dict() for name, part in parts.items()}, file := tmp_path / "c.pt")
    tm.Learner.from_checkpoint(file, toys.mlp(), torch.optim.SGD, scheduler=decay(100))
    for scheduler, words in [(None, "none was given"), (decay(20), "0.05 at step 10.* has 0.09")]:
        with pytest.warns(tm.TrainmemWarning, match=words):
            tm.Learner.from_checkpoint(file, toys.mlp(), torch.optim.SGD, scheduler=scheduler)


def language_model():
    def loss(model, batch):
        return nn.functional.cross_entropy(model(batch[0]).flatten(0, 1), batch[0].flatten())

    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))
    return tm.Learner(model, torch.optim.AdamW(model.parameters(), 0.05), loss=loss)


TOKENS = [(torch.arange(40).view(8, 5) % 9,)]


def test_ragged_rows_are_collated_anew_and_a_probe_counts_its_rows():
    made = []

    def collate(rows):
        made.append(tuple(map(len, rows)))
        return (nn.utils.rnn.pad_sequence(rows, batch_first=True),)

    stream = [[torch.arange(length)] * 4 for length in (3, 5, 8)]
    result = tm.order_cost(language_model(), stream, TOKENS, collate=collate, repeats=2)
    assert any(len(set(lengths)) > 1 for lengths in made) and not result.cautions()
    assert result.manifest["probe"]["rows"] == 8


@pytest.mark.filterwarnings("ignore:The batches differ in shape")
def test_ragged_batches_without_a_collator_say_what_is_left_out():
    stream = [(torch.randint(9, (4, length)),) for length in (5, 7, 5, 7)]
    assert "Pass collate=" in said(tm.order_cost(language_model(), stream, TOKENS, repeats=2))


def test_a_full_shuffle_is_never_said_to_hardly_differ():
    def shuffled(rng):
        return [ROWS[rows] for rows in torch.from_numpy(rng.permutation(160)).split(16)]

    learner, options = toys.trained(optimizer=toys.adamw), {"points": 3, "mimic": False}
    for seed in range(12):
        result = tm.order_cost(learner, shuffled, PROBE, repeats=4, seeds=[seed], **options)
        assert "hardly differs" not in said(result)


def test_a_metric_that_is_nan_is_called_so():
    batches, changes = tm.histories.batches(ROWS, steps=2), ["optimizer reset"]
    with pytest.warns(tm.TrainmemWarning, match="metric"):
        result = tm.impact(
            toys.trained(), batches, PROBE, changes=changes, metric=lambda *_: math.nan
        )
    assert "the metric is NaN at every step" in said(result)
