import numpy as np
import pytest
import torch
import toys
import twin
from scipy.spatial.distance import pdist
from sklearn.decomposition import PCA

from trainmem.learner.borrowing import borrowed
from trainmem.measure.diagnostics import Diagnostics
from trainmem.measure.runner.measurement import Branches


def hsic(x, y):
    centring = np.eye(len(x)) - 1 / len(x)
    return np.trace(x @ x.T @ centring @ y @ y.T @ centring)


def test_the_four_diagnostics_match_the_twin():
    learner, (a, a_prime, b) = toys.trained(), toys.histories(np.random.default_rng(0), k=6)
    measurement = Diagnostics(toys.fixed(a, a_prime, b), k=2)
    with borrowed(learner, toys.PROBE) as loop:
        table = measurement.table(Branches(loop, 0, [0], [measurement.draw(0, 0)]))
    found = table.groupby("diagnostic")["value"].agg(list)

    def after(batches):
        return twin.train((learner.model, learner.optimizers[0]), batches)

    swapped = [
        twin.distances(after(a[:k] + b[:k]), after(b[:k] + a[:k]))["tv"] for k in range(1, 7)
    ]
    assert found["noncommutativity"] == pytest.approx(swapped)

    model, optimizer = after(a[:2])
    gradient = torch.cat(
        [g.flatten() for g in torch.autograd.grad(toys.loss(model, b[0]), list(model.parameters()))]
    )
    momentum = torch.cat(
        [optimizer.state[p]["momentum_buffer"].flatten() for p in model.parameters()]
    )
    assert found["alignment"] == pytest.approx(
        [torch.cosine_similarity(gradient, momentum, 0).item()]
    )

    ends = [after(history[:2] + more) for history in (a, a_prime) for more in ([], b[:2])]
    hidden = [
        torch.cat([model[:-1](x) for x, _ in toys.PROBE]).detach().numpy() for model, _ in ends
    ]
    before, later = (
        hsic(x, y) / np.sqrt(hsic(x, x) * hsic(y, y)) for x, y in (hidden[::2], hidden[1::2])
    )
    assert found["cka"] == pytest.approx([later - before])

    points = np.array([twin.probabilities(end).ravel() for end in ends])
    plane = PCA(2).fit_transform(points) / np.sqrt(points.shape[1])
    assert pdist(np.transpose([found["pc1"], found["pc2"]])) == pytest.approx(pdist(plane))
