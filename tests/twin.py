"""The slow and obvious way to branch a training run: deep copies, and SciPy's distances."""

import copy

import numpy as np
import torch
import toys
from scipy.spatial.distance import cityblock, euclidean, jensenshannon


def train(pair, batches):
    model, optimizer = copy.deepcopy(pair)
    for batch in batches:
        toys.step(model, optimizer, batch)
    return model, optimizer


def graft(weights_of, hidden_of):
    model, optimizer = copy.deepcopy(hidden_of)
    model.load_state_dict(weights_of[0].state_dict())
    return model, optimizer


def reset(pair, make_optimizer):
    model = copy.deepcopy(pair[0])
    return model, make_optimizer(model.parameters())


def probabilities(pair, probe=toys.PROBE):
    model = copy.deepcopy(pair[0]).eval()
    with torch.no_grad():
        return torch.cat([model(x) for x, _ in probe]).softmax(1).numpy()


def losses(pair, batches, factors=None, probe=toys.PROBE):
    """The held-out loss after each step, with each step's learning rate times its factor."""
    model, optimizer = copy.deepcopy(pair)
    rate, found = optimizer.param_groups[0]["lr"], []
    for batch, factor in zip(batches, factors or [1] * len(batches), strict=True):
        optimizer.param_groups[0]["lr"] = rate * factor
        toys.step(model, optimizer, batch)
        judged = copy.deepcopy(model).eval()
        found.append(np.mean([toys.loss(judged, each).item() for each in probe]))
    return np.array(found)


def distances(first, second, probe=toys.PROBE):
    rows = list(zip(probabilities(first, probe), probabilities(second, probe), strict=True))
    return {
        "tv": np.mean([cityblock(p, q) / 2 for p, q in rows]),
        "js": np.mean([jensenshannon(p, q) ** 2 for p, q in rows]),
        "hellinger": np.mean([euclidean(p**0.5, q**0.5) / 2**0.5 for p, q in rows]),
    }


def entering(learner, a_batches, a_prime_batches, make_optimizer):
    start = (learner.model, learner.optimizers[0])
    a, a_prime = train(start, a_batches), train(start, a_prime_batches)
    return {
        "carry": (a, a_prime),
        "reset": (reset(a, make_optimizer), reset(a_prime, make_optimizer)),
        "equalize": (a, graft(a_prime, a)),
        "transplant": (a, graft(a, a_prime)),
    }
