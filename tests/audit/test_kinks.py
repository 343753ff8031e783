"""Under noise, a ReLU that flips in one run alone is no lost state. On plain data."""

import base64
from dataclasses import replace

import numpy as np
import pytest
from audit.plain import run, suspect

from trainmem.audit.judging.noise import WithinNoise, noise_between
from trainmem.launch.events import FirstBackward, Recorded, Replayed
from trainmem.launch.protocol import SKETCH

WINDOW = 14


def replayed(gaps, loss=1.0, **fields):
    """A run whose gradients, of norm 1, are so far from the reference's."""
    sketches = (np.eye(1, SKETCH, dtype="<f4") * np.float32(gap) for gap in gaps)
    events = [
        Replayed(["gradients"], [gap], [1.0], [0.0], base64.b64encode(sketch.tobytes()).decode())
        for gap, sketch in zip(gaps, sketches, strict=True)
    ]
    events += [Recorded(WINDOW, False), FirstBackward(cleared=False)]
    result = run(*events, weights="a" * WINDOW, rates="1" * WINDOW, **fields)
    result.updates = [replace(update, columns={"loss": loss}) for update in result.updates]
    return result


@pytest.mark.parametrize(
    ("noise", "jumps", "loss", "lost", "first"),
    [
        (0.007, {12: 0.06}, 1.001, None, None),
        (0.007, {0: 0.04, 8: 0.04, 10: 0.04}, 1.001, None, None),
        (0.007, {12: 0.06}, 1.05, None, 12),
        (0.007, {12: 0.3}, 1.001, None, 12),
        (0.007, dict.fromkeys(range(2, WINDOW, 2), 0.04), 1.001, None, 2),
        (0.007, {0: 0.06}, 1.001, "gradients", 0),
        (1e-7, {12: 0.06}, 1.0, None, 12),
    ],
)
def test_only_a_rare_jump_with_the_loss_unmoved_is_rounding(noise, jumps, loss, lost, first):
    reference = replayed([0.0] * WINDOW)
    measured = noise_between(reference, replayed([noise] * WINDOW, 1 + noise / 7), WINDOW)
    gaps = [jumps.get(index, noise) for index in range(WINDOW)]
    resumed = replayed(gaps, loss, suspects=[suspect(lost)] if lost else [])
    divergence = WithinNoise(reference, [], measured).divergence(resumed)
    assert (divergence and divergence.index) == first
