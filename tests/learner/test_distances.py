import math

import mpmath
import numpy as np
import pytest
import torch
from scipy.spatial.distance import jensenshannon

from trainmem.learner.probe import cross_entropies
from trainmem.state.distances import as_response, hellinger, js, rms, tv


def rows(*values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float64, 1e-12), (torch.float32, 1e-6), (torch.bfloat16, 1e-6)]
)
@pytest.mark.parametrize("classes", [2, 10, 50_000])
def test_random_rows_match_scipy(classes, dtype, error):
    logits = (torch.randn(2, 20, classes, generator=torch.Generator().manual_seed(0)) * 3).to(dtype)
    ours, (p, q) = as_response(logits, "logits"), logits.double().softmax(-1)
    np.testing.assert_allclose(js(*ours), jensenshannon(p, q, axis=1) ** 2, atol=error)
    np.testing.assert_allclose(hellinger(*ours) ** 2, 1 - (p * q).sqrt().sum(1), atol=error)
    np.testing.assert_allclose(tv(*ours), 1 - torch.minimum(p, q).sum(1), atol=error)


def test_a_huge_loss_does_not_underflow():
    logits, labels = torch.tensor([[0.0, -200.0], [0.0, 0.0]]), torch.tensor([1, -100])
    assert float(cross_entropies(logits, "logits", labels)) == pytest.approx(200)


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
