"""Back-flow as a careful researcher would write it without trainmem.

The snapshot is cached and restored in place, the reset zeroes the momentum in place, and the
distances are vectorised. Carry and reset each run from the start.
"""

import numpy as np
import torch
from torch.nn.functional import cross_entropy


def distances(p, q):
    m = (p + q) / 2
    js = (torch.xlogy(p, p / m) + torch.xlogy(q, q / m)).sum(1) / 2
    hellinger = (p.sqrt() - q.sqrt()).norm(dim=1) / 2**0.5
    return np.array([float(d.mean()) for d in ((p - q).abs().sum(1) / 2, js, hellinger)])


def backflow(model, optimizer, histories, probe, seed, repeats):
    """Δ by repeat, condition (carry, reset) and metric (tv, js, hellinger)."""
    momentum = [optimizer.state[p]["momentum_buffer"] for p in model.parameters()]
    live = [*model.state_dict().values(), *momentum]
    snapshot = [tensor.clone() for tensor in live]

    def restore():
        for tensor, saved in zip(live, snapshot, strict=True):
            tensor.copy_(saved)

    def train_and_predict(batches):
        model.train()
        for x, y in batches:
            optimizer.zero_grad()
            cross_entropy(model(x), y).backward()
            optimizer.step()
        model.eval()
        with torch.inference_mode():
            return torch.cat([model(x) for x, _ in probe]).softmax(1)

    def branch(history, b, reset):
        restore()
        before = train_and_predict(history)
        for buffer in momentum if reset else ():
            buffer.zero_()
        return before, train_and_predict(b)

    deltas = np.empty((repeats, 2, 3))
    for repeat in range(repeats):
        a, a_prime, b = histories(np.random.default_rng([seed, repeat]))
        for reset in (0, 1):
            (p1, p2), (q1, q2) = branch(a, b, reset), branch(a_prime, b, reset)
            deltas[repeat, reset] = distances(p2, q2) - distances(p1, q1)
    restore()
    model.train()
    return deltas
