"""A small shuffle buffer leaves memory in the labels. A full shuffle leaves none."""

import numpy as np

import trainmem as tm

rng = np.random.default_rng(0)
# Ten classes, stored in shards of 100 examples that each hold one class.
stored = np.repeat(np.concatenate([rng.permutation(10) for _ in range(6)]), 100)


def through_buffer(labels, size):
    """Serve a random item of the buffer, and refill its place from the stored order."""
    buffer = list(labels[:size])
    for label in labels[size:]:
        place = rng.integers(size)
        yield buffer[place]
        buffer[place] = label
    yield from rng.permutation(buffer)


for name, labels in (
    ("A buffer of 64", list(through_buffer(stored, 64))),
    ("A full shuffle", rng.permutation(stored)),
):
    print(f"{name}\n{tm.stream(labels, max_order=3)}\n")
