import math

import mpmath
import numpy as np
import pytest
import torch
from scipy.spatial.distance import jensenshannon

from trainmem.engines.distances import as_response, hellinger, js, rms, tv


def rows(*values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize("classes", [2, 10, 100])
def test_random_rows_match_scipy(classes):
    logits = torch.randn(2, 50, classes, generator=torch.Generator().manual_seed(0)) * 3
    p, q = (as_response(x, "logits") for x in logits)
    np.testing.assert_allclose(p, logits[0].double().softmax(-1), rtol=1e-13)
    np.testing.assert_allclose(js(p, q), jensenshannon(p, q, axis=1) ** 2, rtol=1e-10)
    np.testing.assert_allclose(hellinger(p, q) ** 2, 1 - (p * q).sqrt().sum(1), rtol=1e-8)
    np.testing.assert_allclose(tv(p, q), 1 - torch.minimum(p, q).sum(1), rtol=1e-10)


def test_exact_zeros_reach_the_ends_of_the_range():
    p, q = rows([1, 0, 0]), rows([0, 1, 0])
    assert [float(f(p, q)) for f in (tv, js, hellinger)] == pytest.approx(
        [1, math.log(2), 1], rel=1e-13
    )
    assert [float(f(p, p)) for f in (tv, js, hellinger, rms)] == [0, 0, 0, 0]


def test_near_equal_rows_keep_their_digits():
    p, q = [0.25, 0.75], [0.25 + 2**-33, 0.75 - 2**-33]
    with mpmath.workdps(50):
        terms = [
            (mpmath.mpf(x), (mpmath.mpf(x) + y) / 2) for x, y in zip(p + q, q + p, strict=True)
        ]
        exact = float(sum(x * mpmath.log(x / m) for x, m in terms) / 2)
    assert float(js(rows(p), rows(q))) == pytest.approx(exact, rel=1e-5, abs=0)


def test_masked_classes_and_single_outputs():
    assert as_response(rows([0, -math.inf]), "logits").tolist() == [[1, 0]]
    assert as_response(rows([math.log(3)]), "logits")[0].tolist() == pytest.approx([0.25, 0.75])
    assert as_response(rows([0.75]), "probabilities").tolist() == [[0.25, 0.75]]
