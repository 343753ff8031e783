import argparse
import dataclasses
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from trainmem import privacy
from trainmem.state.compare import ABSENT, difference, differing, distance, identical


@dataclasses.dataclass
class Settings:
    mean: object


def looped(value):
    node = argparse.Namespace(value=value)
    node.parent = node
    return node


MAKERS = [
    random.Random,
    np.random.RandomState,
    np.random.default_rng,
    lambda n: torch.Generator().manual_seed(n),
    lambda n: argparse.Namespace(mean=np.full(3, n)),
    lambda n: Settings(torch.full((3,), n)),
    lambda n: np.array([Settings(n)], dtype=object),
    lambda n: torch.quantize_per_tensor(torch.ones(64) + n, 0.1, 0, torch.qint8),
    lambda n: torch.empty(n + 1, device="meta"),
    lambda n: torch.eye(2).mul(n).to_sparse(),
    lambda n: {"ab"[n]: 1},
    lambda n: {n, 5},
    lambda n: Path(str(n)),
    lambda n: [float("nan"), n],
    looped,
]


@pytest.mark.filterwarnings("ignore:.*quantize")
@pytest.mark.parametrize("make", MAKERS)
def test_values_compare_by_content(make):
    assert identical(make(0), make(0)) and difference(make(0), make(0)) is None
    assert not identical(make(0), make(1)) and difference(make(0), make(1))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (torch.tensor(0.5), torch.tensor(0.5).bfloat16(), ("dtype", "float32", "bfloat16", "")),
        ({"x": torch.tensor([1, 2])}, {"x": torch.tensor([1, 7])}, ("value", "2", "7", "['x'][1]")),
        ({"a": 1}, {"b": 1}, ("absent", "1", "absent", "['a']")),
        ([1], [1, 2], ("shape", "[1]", "[1, 2]", "")),
        (ABSENT, None, ("absent", "absent", "None", "")),
    ],
)
def test_a_difference_has_a_kind(first, second, expected):
    privacy.allow(["x", "a"])  # as a script's source that spells them would
    assert dataclasses.astuple(difference(first, second)) == expected


def test_the_tolerance_is_relative_and_spares_only_floating_point_values():
    first = {"w": torch.full((4,), 1e6), "lr": 0.1, "step": 10**6, "bad": torch.ones(1)}
    second = {"w": first["w"] + 1, "lr": 0.1000001, "step": 10**6 + 1, "bad": torch.ones(1) / 0}
    assert differing(first, second) == differing(first, second, 1e-7) == list(first)
    assert differing(first, second, 1e-5) == ["step", "bad"]


def test_the_distance_over_several_chunks():
    values = torch.zeros(2**21 + 4)
    assert distance(values, values + 2) == pytest.approx(2 * len(values) ** 0.5)


def test_an_infinity_that_both_hold_is_no_distance():
    mask = torch.tensor([-torch.inf, torch.nan, 1])
    assert distance(mask, mask * 3) == 2 and difference(mask, mask * 1.0001, 1e-3) is None
    assert difference(mask, mask * torch.tensor([-1, 1, 1]), 1e-3).element == "[0]"
