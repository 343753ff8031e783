"""Your own iteration under noise with memory: predicted limits beside simulated runs."""

import warnings

import trainmem as tm

# Each run is dealt one of two coins for good. x is pulled towards the toss, and damped.
noise = tm.sa.mixture([[0.9, 0.1], [0.2, 0.8]], weights=[0.25, 0.75], values=[-1.0, 1.0])


def h(x, z):
    return z - x - x**3


warnings.simplefilter("ignore", tm.TrainmemWarning)  # the result prints its cautions too
result = tm.sa.compare(h, noise, 0.0, schedule=tm.sa.Schedule(scale=0.5, power=0.8))
print(result)
print("Page:", result.report("stochastic_approximation.html"))
