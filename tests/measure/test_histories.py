from collections import Counter

import numpy as np
import pytest
import torch
import toys
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

import trainmem as tm

IDS, LABELS = torch.arange(400.0)[:, None], torch.arange(400) % 4


class Loaded(Dataset):
    def __len__(self):
        return len(IDS)

    def __getitem__(self, row):
        return IDS[row], int(LABELS[row])


KINDS = [
    TensorDataset(IDS, LABELS),
    Loaded(),
    Subset(TensorDataset(IDS.repeat(2, 1), LABELS.repeat(2)), range(400, 800)),
]


def draw(histories, seed=0):
    return histories(np.random.default_rng(seed))


def ids(*batches):
    return {int(value) for x, _ in batches for value in x.flatten()}


@pytest.mark.parametrize("dataset", KINDS)
@pytest.mark.parametrize(("overlap", "shared"), [(0, 0), (0.55, 11), (1, 20)])
def test_different_rows_with_overlap_and_matching(dataset, overlap, shared):
    a, a_prime, b = draw(
        tm.histories.rows(dataset, k=2, batch_size=20, overlap=overlap, match=True)
    )
    assert len(ids(*a, *a_prime)) == 80
    for own, later in zip(a, b, strict=True):
        assert len(ids(later)) == 20
        assert len(ids(later) & ids(own)) == len(ids(later) & ids(*a, *a_prime)) == shared
        assert Counter(later[1].tolist()) == Counter(own[1].tolist())
        assert later[1].tolist() == (later[0].flatten() % 4).tolist()


def test_every_kind_of_data_set_gives_the_same_batches():
    first, *others = (draw(tm.histories.rows(dataset, overlap=0.5)) for dataset in KINDS)
    for other in others:
        toys.assert_same(first, other)


def test_another_order():
    a, a_prime, b = draw(tm.histories.order(KINDS[0], k=3, b_steps=7))
    toys.assert_same(a, a_prime[::-1])
    assert len(b) == 7 and not ids(*a) & ids(*b)


def test_two_data_sets():
    second, third = (TensorDataset(IDS + shift, LABELS) for shift in (1000, 2000))
    a, a_prime, b = draw(tm.histories.datasets(KINDS[1], second, third, overlap=0.25, match=True))
    assert [{i // 1000 for i in ids(*phase)} for phase in (a, a_prime, b)] == [{0}, {1}, {0, 2}]


@pytest.mark.parametrize("per_row", [True, False])
def test_augmentations_share_rows_and_draws_and_leave_the_data_alone(per_row):
    def jitter(x):
        return x.add_(torch.rand_like(x) / 2)

    histories = tm.histories.augmentation(
        KINDS[0], jitter, lambda x: -jitter(x), reuse=True, per_row=per_row
    )
    a, a_prime, _ = draw(histories)
    assert all(torch.equal(x, -other) for (x, _), (other, _) in zip(a, a_prime, strict=True))
    assert len(ids(*a)) == 32 and len(torch.cat([x for x, _ in a]).unique()) == 96
    assert torch.equal(IDS, torch.arange(400.0)[:, None])


@pytest.mark.parametrize("as_list", [False, True])
def test_probe_rows_in_the_data_warn(as_list):
    x, y = toys.batches(1, rows=300)[0]
    data = list(zip(x, y, strict=True)) if as_list else TensorDataset(x, y)
    histories = tm.histories.rows(data)
    with pytest.warns(tm.TrainmemWarning, match="At least 2 of the probe's rows"):
        result = tm.backflow(toys.trained(), histories, [*toys.PROBE, (x[:2], y[:2])], repeats=1)
    assert "probe's rows" in result.cautions()[0]
    assert not tm.backflow(
        toys.trained(), histories, TensorDataset(*toys.PROBE[0]), repeats=1
    ).cautions()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tm.histories.rows(DataLoader(KINDS[0])), r"\.dataset"),
        (lambda: tm.histories.rows(KINDS[0], overlap=50), "from 0 to 1"),
        (lambda: tm.histories.rows(KINDS[0], b_steps=10**9), "at most 100,000 steps"),
        (lambda: tm.histories.rows(KINDS[0], k=10**9, reuse=True), "at most 100,000 steps"),
        (lambda: tm.sa.histories(tm.sa.markov([[1.0]]), [0], k=10**6), "at most 100,000 steps"),
        (lambda: tm.histories.order(KINDS[0], k=1), "k of 2 or more"),
        (lambda: draw(tm.histories.rows(KINDS[0], k=10)), "need 640 distinct rows"),
        (lambda: draw(tm.histories.rows(TensorDataset(IDS, IDS / 7), match=True)), "class label"),
        (
            lambda: draw(tm.histories.rows(TensorDataset(IDS, IDS.long()), match=True)),
            "too few rows",
        ),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(tm.InputError, match=message):
        make()
