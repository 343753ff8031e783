"""The cost of an order: against deep copies, and on orders whose verdict is known."""

import numpy as np
import pytest
import torch
import toys
import twin

import trainmem as tm
from trainmem.measure.order.run import OrderCost

((X, Y),) = toys.batches(1, seed=3, rows=96)
PROBE = toys.batches(1, seed=4, rows=400)


def dealt(order, size=8):
    return [(X[rows], Y[rows]) for rows in torch.as_tensor(order).split(size)]


def sorted_rows(rng):
    return dealt(np.lexsort((rng.random(96), Y.numpy())))


@pytest.mark.parametrize("engine", ["loop", "batched"])
def test_every_branch_has_the_streams_rows_and_matches_deep_copies(engine, monkeypatch):
    seen = []
    for name, place in (("reference", 1), ("losses", 2)):
        real = getattr(OrderCost, name)
        spy = lambda *a, real=real, place=place: seen.append(a[1 + place][0]) or real(*a)  # noqa: E731
        monkeypatch.setattr(OrderCost, name, spy)
    learner, streams = toys.trained(), {"a": dealt(range(30)), "b": dealt(range(29, -1, -1))}
    frame = tm.order_cost(learner, streams, toys.PROBE, repeats=1, engine=engine).frame
    reference, *branches = (phase.batches for phase in seen[-5:])  # the two share their reshuffle
    start = (learner.model, learner.optimizers[0])
    for (_, rows), batches in zip(frame.groupby("order", sort=False), branches, strict=True):
        expected = twin.losses(start, batches) - twin.losses(start, reference)
        np.testing.assert_allclose(rows["excess"], expected, atol=1e-12)
    for batches in (reference, *branches):
        x, y = map(torch.cat, zip(*batches, strict=True))
        assert [len(labels) for _, labels in batches] == [8, 8, 8, 6]
        assert y.equal(x.flatten(1)[:, :3].argmax(1)) and x.unique().equal(X[:30].unique())


def test_the_cheapest_harmless_candidate_is_named():
    streams = {96: lambda rng: dealt(rng.permutation(96)), 1: sorted_rows}
    result = tm.order_cost(toys.trained(), streams, PROBE, margin=0.1, engine="batched")
    rows = result.verdicts.set_index("order")
    assert rows["effect"].to_dict() == {
        **{"1": "harmful", "1 (Markov mimic)": "harmful"},
        **{"96": "harmless", "96 (Markov mimic)": "harmless"},
    }
    assert result.recommendation == "96" and "Use 96" in str(result)
    assert "of the labels hurt too? Yes." in str(result)
    assert rows.loc["1", "correlated"] > 2 > 1.5 > rows.loc["96", "correlated"]


def test_one_lucky_or_unlucky_order_is_not_called_harmful():
    fixed = dealt(np.random.default_rng(8).permutation(96))
    result = tm.order_cost(toys.trained(), fixed, PROBE, margin=0.005, engine="batched")
    assert result.verdicts["effect"][0] == "unclear" and "one order's luck" in " ".join(
        str(result).split()
    )
    spread = result.frame.query("order == 'stream' and step == 12")["reference"].std()
    assert result.verdicts["high"][0] - result.verdicts["final"][0] > 2 * spread


def test_an_endless_stream_without_labels_is_cut_and_gets_no_mimic():
    def endless(rng):
        while True:
            yield {"x": X[rng.integers(96, size=4)]}

    options = {"predict": lambda model, batch: model(batch["x"]), "outputs": "values"}
    learner = toys.trained(loss=lambda model, batch: model(batch["x"]).square().mean(), **options)
    summary = tm.order_cost(learner, endless, [{"x": X}], steps=3, repeats=2).summary
    assert summary[["order", "step"]].to_numpy().tolist() == [["stream", s] for s in (1, 2, 3)]


@pytest.mark.parametrize(
    ("stream", "message"),
    [
        ([(X[:4], Y[:4], "name")], "cannot be reshuffled"),
        ({"a": dealt(range(8)), "b": dealt(range(16))}, "same number"),
        (iter(dealt(range(16))), "one-shot"),
        ({"x": X}, "must be a loader"),
    ],
)
def test_mistakes(stream, message):
    with pytest.raises(tm.InputError, match=message):
        tm.order_cost(toys.trained(), stream, toys.PROBE, repeats=2)
