"""Has my loss levelled off, and how many of its digits can I trust?

A linear model is fitted by SGD to rows that each stay for five steps, as from a small buffer.
"""

import numpy as np

import trainmem as tm

rng = np.random.default_rng(0)
truth, weights, losses = rng.normal(size=20), np.zeros(20), []
for step in range(4000):
    if step % 5 == 0:
        x = rng.normal(size=(16, 20))
        y = x @ truth + 0.5 * rng.normal(size=16)
    error = x @ weights - y
    losses.append(np.mean(error**2))
    weights -= 0.01 * x.T @ error / 16

result = tm.stream(losses)  # or tm.stream("metrics.csv", column="loss")
print(result)
print("Page:", result.report("final_loss.html"))
