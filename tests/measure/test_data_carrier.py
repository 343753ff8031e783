"""A Learner's own source of batches is branched with the rest of its state."""

import copy

import numpy as np
import pytest
import torch
import toys
import twin
from torch.utils.data import DataLoader, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import trainmem as tm

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
ROWS = TensorDataset(*toys.batches(1, rows=20)[0])


class Echo:
    """Gives back the last value that training has shown it."""

    def __init__(self):
        self.seen = []

    def __next__(self):
        return self.seen[-1]


def test_memory_is_split_between_the_optimizer_and_the_data_as_in_closed_form():
    echo = Echo()

    def loss(model, c):
        echo.seen += [c] * model.training
        return (model.w - c) ** 2 / 2

    def predict(model, batch):
        return model.w.reshape(1, 1)

    # Both histories end at w = 0, with buffers ±0.8. One step on c then gives 0.1·(c − 0.9·buffer).
    learner = toys.scalar(loss=loss, predict=predict, outputs="values", data=echo)
    histories = toys.fixed([0.8, -1.44], [-0.8, 1.44], 1)
    shares = tm.attribute(learner, histories, [0.0], repeats=1).summary.set_index("carrier")
    by_optimizer, by_data = 0.1 * 0.9 * 1.6, 0.1 * 2.88
    both = by_data + by_optimizer
    assert shares.loc[["optimizer", "data"], "alone"].tolist() == pytest.approx(
        [by_optimizer, by_data]
    )
    assert shares.loc["data", "mean"] == pytest.approx(by_data)
    assert shares["mean"].sum() == pytest.approx(both) and echo.seen == []


class ShuffleBuffer:
    """It has a generator of its own, and no state_dict."""

    def __init__(self):
        self.rng, self.held, self.position = np.random.default_rng(0), [0, 1, 2], 3

    def __next__(self):
        self.held.append(self.position % 5)
        self.position += 1
        first = 4 * self.held.pop(self.rng.integers(4))
        return ROWS[first : first + 4]


def test_a_shuffle_buffer_against_deep_copies():
    source = ShuffleBuffer()
    next(source)
    learner = toys.trained(data=source, data_factory=ShuffleBuffer)
    start, untouched = (learner.model, learner.optimizers[0]), copy.deepcopy(source)
    following = [next(untouched) for _ in range(7)]
    a, a_prime = twin.train(start, following[:1]), twin.train(start, following[:3])
    expected = twin.distances(twin.train(a, following[1:5]), twin.train(a_prime, following[3:7]))
    curve = tm.memory_curve(learner, toys.fixed(1, 3, 4), toys.PROBE, repeats=1)
    assert toys.values(curve, "distance", condition="carry", step=4) == pytest.approx(
        expected["tv"]
    )

    result, new = tm.impact(learner, 5, toys.PROBE, repeats=2), ShuffleBuffer()
    again = twin.losses(start, [next(new) for _ in range(5)]) - twin.losses(start, following[:5])
    assert result.summary.query("change == 'data position lost'")["mean"].tolist() == pytest.approx(
        again
    )
    assert "this one order" in " ".join(result.cautions())
    toys.assert_same([next(source) for _ in range(7)], following)


def loader(**options):
    return StatefulDataLoader(ROWS, 4, **options)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_stateful_loader_goes_on_in_the_branches_and_in_the_callers_loop(shuffle):
    def run(measured):
        source = loader(shuffle=shuffle, generator=torch.Generator().manual_seed(1))
        learner, seen, result = toys.trained(data=source), [], None
        for _ in range(3):
            for batch in source:
                seen.append((batch, source.state_dict()["_num_yielded"]))
                if measured and len(seen) == 2:
                    result = tm.impact(
                        learner, 6, toys.PROBE, changes="data position lost", repeats=1
                    )
        return learner, seen, result

    (learner, plain, _), (_, seen, result) = run(False), run(True)
    toys.assert_same(seen, plain)
    start, batches = (learner.model, learner.optimizers[0]), [batch for batch, _ in plain]
    same = 3 if shuffle else 6  # after a load, torchdata shuffles its next epoch otherwise
    expected = twin.losses(start, batches[2 : 2 + same])
    assert result.frame["reference"].tolist()[:same] == pytest.approx(expected)
    assert result.frame["excess"].all()
    if not shuffle:
        assert result.frame["loss"].tolist() == pytest.approx(twin.losses(start, batches[:6]))


def test_the_source_is_saved_with_the_learner(tmp_path):
    learner, resumed = toys.trained(data=loader()), toys.trained(data=loader())
    next(iter(learner.data))
    tm.restore_state(tm.save_state(tmp_path / "state", learner), resumed)
    toys.assert_same(next(iter(resumed.data)), ROWS[4:8])


class Restarting:
    def __iter__(self):
        return iter(DataLoader(ROWS, 4))


class Spent:
    def __next__(self):
        raise StopIteration


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (DataLoader(ROWS), "cannot be saved"),
        ((batch for batch in toys.PROBE), "cannot be saved"),
        (Restarting(), "another batch after its state is saved"),
        (Spent(), "ran out"),
    ],
)
def test_a_source_that_cannot_be_branched_is_refused(source, message):
    with pytest.raises(tm.InputError, match=message):
        tm.backflow(toys.trained(data=source), toys.fixed(toys.PROBE, toys.PROBE, 2), toys.PROBE)
