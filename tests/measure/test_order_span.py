"""`order-cost` on recorded runs, against theory and against the same loop run again."""

import json

import numpy as np
import pytest
import torch
from tapes.steps import descend
from torch import nn
from torch.nn import functional as F

import trainmem as tm
from trainmem.files import to_json
from trainmem.learner.borrowing import borrowed
from trainmem.measure.order import span
from trainmem.measure.order.noise import examine_stream
from trainmem.measure.order.recorded import RecordedRows
from trainmem.measure.order.span import order_of_span
from trainmem.stats.orders import buffer_order


def recorded(parts, batches, probe, at=0, is_end=True):
    """The probe's batches follow the others, so that the capture takes them for its probe."""
    with tm.capture(at=at, updates=len(batches) - at) as run:
        fit(*parts, [*batches, *probe])
    run.learner.capture["horizon"] = {"is_end": is_end}
    return run.learner, run.updates, run.probe


def fit(model, optimizer, loss, batches):
    for batch in batches:
        descend(optimizer, loss(model, batch))
    return model


def squared_error(model, targets):
    return (model(torch.ones(1)) - targets).square().sum(1).mean() / 2


def mean_finder(width=4, rate=0.1):
    model = nn.Linear(1, width, bias=False)
    nn.init.zeros_(model.weight)
    return model, torch.optim.SGD(model.parameters(), rate), squared_error


def sticky(rows, width, leaves, seed=0):
    """Each column is a chain on ±1, whose correlation time is (1 − leaves) / leaves."""
    flips = np.random.default_rng(seed).random((rows, width))
    flips = flips < np.where(np.arange(rows) == 0, 0.5, leaves)[:, None]
    return torch.tensor(np.cumsum(flips, axis=0) % 2 * 2.0 - 1).float()


def around(centres, rows, seed=0):
    noise = torch.randn(len(centres) * rows, 4, generator=torch.Generator().manual_seed(seed))
    return torch.tensor(centres).repeat_interleave(rows)[:, None] + noise / 2


def mixed(rows, seed=0):
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))]


ROWS = around([-1.0, 1.0, -1.0, 1.0], 120)
PROBE = mixed(around([-1.0, 1.0], 1024, seed=1)).split(512)


@pytest.fixture(scope="module")
def in_shards():
    return recorded(mean_finder(), ROWS.split(8), PROBE)


@pytest.fixture(scope="module")
def priced(in_shards, tmp_path_factory):
    out = tmp_path_factory.mktemp("order")
    return order_of_span(*in_shards, margin=0.2, out=out), out


def loss_after(rows):
    return squared_error(fit(*mean_finder(), rows.split(8)), torch.cat(PROBE)).item()


def test_shards_are_regimes_whose_cost_and_cure_the_loop_itself_confirms(priced):
    result = priced[0].to_dict()
    stretches = [tuple(row.values()) for row in result["regimes"]]
    assert stretches == [
        ("A", 1, 15, True),
        ("B", 16, 30, True),
        ("A", 31, 45, True),
        ("B", 46, 60, True),
    ]
    script, mimic, *_ = result["verdicts"]
    reshuffled = np.mean([loss_after(mixed(ROWS, seed)) for seed in range(8)])
    assert script["effect"] == "harmful" and mimic["mimic"]
    assert script["final"] == pytest.approx(loss_after(ROWS) - reshuffled, abs=0.03)
    assert result["effective_batch"] == pytest.approx(8, rel=0.3)
    rng = np.random.default_rng(5)
    buffered = [loss_after(ROWS[buffer_order(480, result["buffer"], rng)]) for _ in range(8)]
    assert np.mean(buffered) - reshuffled < 0.2 and result["buffer"] < 480
    first, last = result["forgotten"]
    assert first["final"] > 3 * first["learnt"] and last["final"] == last["learnt"]
    assert "What is forgotten? A." in str(priced[0])


def test_a_folder_opens_and_goes_on_without_a_pass_made_twice(in_shards, priced, monkeypatch):
    result, out = priced
    assert to_json(tm.load(out).to_dict()) == to_json(result.to_dict())
    assert result.plot().axes[0].get_title("left") == "The loss on each regime's rows"
    monkeypatch.setattr(span._Passes, "_pass", None)
    assert str(order_of_span(*in_shards, margin=0.2, out=out)) == str(result)
    with pytest.raises(tm.InputError, match="data was"):
        order_of_span(*recorded(mean_finder(), mixed(ROWS).split(8), PROBE), out=out)


def test_two_folders_can_be_compared(priced):
    shuffled = order_of_span(*recorded(mean_finder(), mixed(ROWS).split(8), PROBE))
    both = tm.compare({"shuffled": shuffled, "in shards": priced[1]})
    gap = priced[0].verdicts["final"][0] - shuffled.verdicts["final"][0]
    assert both.contrasts["mean"].tolist() == pytest.approx([gap])
    assert "Yes: in shards" in both.page().html()


def test_a_spent_budget_is_said_and_no_buffer_is_guessed(in_shards):
    result = order_of_span(*in_shards, budget=0)
    assert (len(result.verdicts), result.buffer) == (1, len(ROWS))
    assert "--budget ended the search" in str(result)


@pytest.mark.parametrize(
    ("at", "is_end", "effect", "says"),
    [
        (0, True, "harmless", "Yes"),
        (20, True, "unclear", "--at 0"),
        (0, False, "unclear", "a new --out"),
    ],
)
def test_only_a_span_that_covers_the_run_is_harmless(at, is_end, effect, says):
    result = order_of_span(*recorded(mean_finder(), mixed(ROWS).split(8), PROBE, at, is_end))
    figures = json.loads(to_json(result.to_dict()))
    assert (figures["verdicts"][0]["effect"], figures["buffer"]) == (effect, None)
    assert [(row["first"], row["last"]) for row in figures["regimes"]] == [(at + 1, 60)]
    assert says in str(result)


@pytest.mark.slow
@pytest.mark.parametrize("leaves", [0.5, 0.05])
def test_a_sticky_chain_has_its_effective_batch_and_the_excess_that_theory_gives(leaves):
    """The loss of the mean of all rows is the least, and the excess is half the squared error."""
    batch, width, rate = 8, 200, 0.05
    rows = sticky(600 * batch, width, leaves)
    probe = [torch.zeros(batch, width)] * 2
    result = order_of_span(*recorded(mean_finder(width, rate), rows.split(batch), probe), budget=0)
    assert len(result.regimes) == 1
    assert result.effective_batch == pytest.approx(batch * leaves / (1 - leaves), rel=0.15)
    if leaves < 0.5:
        # A batch of rows moves the iterate as so many steps with that share of the rate do.
        variances = [
            tm.sa.predict(
                lambda x, z: z - x,
                tm.sa.markov([[1 - p, p], [p, 1 - p]], values=[-1.0, 1.0]),
                0.0,
                schedule=rate / batch,
                compile=False,
            )
            .limits[0]
            .covariance.item()
            for p in (leaves, 0.5)
        ]
        excess = width * (variances[0] - variances[1]) / 2
        assert result.verdicts["final"][0] == pytest.approx(excess, rel=0.3)


def test_a_short_window_inside_one_shard_does_not_speak_for_the_stream(in_shards):
    learner, updates, probe = in_shards
    result = tm.order_cost(learner, updates[:6], probe[:1], margin=1, repeats=2, points=1)
    assert result.findings()[0].answer.startswith("Within the recorded updates it is, but")


def test_a_resume_does_not_pass_for_the_whole_run():
    model, _, loss = mean_finder()
    parts = model, torch.optim.SGD(model.parameters(), 0.05, momentum=0.5), loss
    fit(*parts, ROWS[:80].split(8))
    result = order_of_span(*recorded(parts, mixed(ROWS).split(24), PROBE))
    assert result.verdicts[["effect", "note"]].iloc[0].tolist() == [
        "unclear",
        "harmless within these updates",
    ]


def test_rows_that_cannot_be_shown_to_move_stay_together_and_that_is_said():
    def loss(model, rows):
        errors = (model(torch.ones(1)) - rows[:, 1:] - rows[:, :1]).square()
        return errors.sum(1) @ (torch.arange(8.0) / 28)

    model, optimizer, _ = mean_finder(3)
    result = order_of_span(
        *recorded((model, optimizer, loss), mixed(ROWS)[:160].split(8), ROWS[:16].split(8))
    )
    assert result.to_dict()[
        "batch"
    ] == 8 and "100% of the updates the rows could not be moved" in str(result).replace("\n  ", " ")
    assert not str(result).startswith("Is the order good enough? Yes")


def test_like_rows_within_a_batch_shrink_it_though_no_batch_follows_from_the_last():
    rows = torch.randn(400, 16, generator=torch.Generator().manual_seed(0)).repeat_interleave(4, 0)
    learner, updates, probe = recorded(mean_finder(16), rows.split(16), rows[:32].split(16))
    with borrowed(learner, probe, None, updates[:1]) as loop:
        before = learner.capture["updates_spent"]
        noise = examine_stream(loop, RecordedRows(loop, updates))
    # One pass, and at most 16 updates to settle and 128 to compare with.
    assert learner.capture["updates_spent"] - before <= len(updates) + 16 + 128
    assert (noise["correlated"], noise["clumped"]) == pytest.approx((1, 4), rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options", "slope"),
    [(torch.optim.SGD, {}, 4), (torch.optim.SGD, {"momentum": 0.9}, 2), (torch.optim.AdamW, {}, 2)],
)
def test_the_variance_between_orders_goes_with_the_rate_as_sweeney_finds(kind, options, slope):
    x = torch.randn(24, 1, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64)

    def first_value(model, rows):
        return (model(rows) - rows[:, :1]).square().mean()

    def variance(rate):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 1)).double()
        parts = model, kind(model.parameters(), rate, **options), first_value
        frame = order_of_span(*recorded(parts, x[:16], x[16:]), repeats=6).frame
        return frame.query("order == 'reshuffled' and step == 16 and rows == 'held out'")[
            "loss"
        ].var()

    assert np.log10(variance(1e-4) / variance(1e-5)) == pytest.approx(slope, abs=0.2)


class Sequences(nn.Module):
    """Time is its first axis. It starts with the same output for any input."""

    def __init__(self):
        super().__init__()
        self.embedding, self.cell, self.head = nn.Embedding(50, 6), nn.GRU(6, 6), nn.Linear(6, 50)
        nn.init.zeros_(self.head.weight)

    def forward(self, tokens):
        return self.head(self.cell(self.embedding(tokens))[0])


def time_first(model, rows):
    tokens = rows.T.contiguous()
    return F.cross_entropy(model(tokens[:-1]).flatten(0, 1), tokens[1:].reshape(-1))


def counted_labels(model, rows):
    labels = rows[:, 1:].masked_fill(rows[:, 1:] % 3 == 0, -100)
    logits = model(rows[:, :-1].T).permute(1, 2, 0)
    return F.cross_entropy(logits, labels, reduction="sum") / (labels != -100).sum()


@pytest.mark.parametrize(
    ("loss", "length"), [(time_first, 5), (time_first, 8), (counted_labels, 5)]
)
def test_dealt_rows_train_as_the_loop_does_on_those_rows(loss, length):
    def parts():
        torch.manual_seed(0)
        model = Sequences()
        return model, torch.optim.SGD(model.parameters(), 0.5), loss

    tokens = torch.randint(50, (26, length), generator=torch.Generator().manual_seed(0))
    learner, updates, probe = recorded(parts(), tokens.split(4), tokens[:8].split(4))
    order = np.append(np.random.default_rng(0).permutation(24), [24, 25])  # the last batch is short
    with borrowed(learner, probe, None, updates[:1]) as loop:
        rows = RecordedRows(loop, updates)
        loop.load(loop.base)
        for batch in rows.dealt(order):
            learner.step(None, batch.to(loop.device))
        expected = fit(*parts(), tokens[order].split(4))
        torch.testing.assert_close(learner.model.state_dict(), expected.state_dict())
