"""My loader serves long stretches of one domain. What does that cost, and does momentum help?

One weight is fitted by SGD to two domains. Each wants another value, and pulls with another force.
"""

import trainmem as tm

TARGETS, CURVATURES = (5.0, 0.0), (0.2, 1.8)
loader = tm.sa.markov([[0.9, 0.1], [0.1, 0.9]])  # a stretch lasts ten batches on average


def minus_gradient(weight, domain):
    return CURVATURES[domain] * (TARGETS[domain] - weight)


for lr, momentum in [(0.05, 0.0), (0.005, 0.9), (0.005, 0.0)]:
    prediction = tm.sa.predict(minus_gradient, loader, 0.0, schedule=lr, momentum=momentum)
    print(f"lr {lr}, momentum {momentum}")
    spread = prediction.findings[1]
    print(f"  {spread.answer} {spread.detail}")
