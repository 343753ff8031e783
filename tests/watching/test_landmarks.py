"""A generator that has gone on from a saved state is told from one that has not."""

import random

import numpy as np
import pytest
import torch

from trainmem.state.rng import GeneratorAdapter
from trainmem.watching.landmarks import advance_of, landmark_of

KINDS = {
    "torch": (
        lambda seed: torch.Generator().manual_seed(seed),
        lambda g: torch.randn(9, generator=g),
    ),
    "random": (random.Random, lambda generator: generator.sample(range(99), 9)),
    "RandomState": (np.random.RandomState, lambda generator: generator.randn(9)),
    "Generator": (np.random.default_rng, lambda generator: generator.integers(9, size=9)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_only_a_later_state_of_the_same_stream_comes_to_the_landmark(kind):
    build, draw = KINDS[kind]

    def state_after(draws, seed=0):
        generator = build(seed)
        for _ in range(draws):
            draw(generator)
        (state,) = GeneratorAdapter(generator, "").read().values()
        return state

    landmark = landmark_of(state_after(100))
    answers = [advance_of(landmark, state_after(draws)) for draws in (0, 99, 100, 101, 400)]
    assert answers[:3] == [None, None, 0] and 0 < answers[3] < answers[4]
    assert advance_of(landmark, state_after(101, seed=1)) is None
