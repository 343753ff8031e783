"""Has a generator gone on from a saved state? Its state is never stored.

A *landmark* is what the generator would draw a little way after the save. One that was restored,
and has drawn a few numbers since, comes to it sooner than that. This works however it was restored.
"""

import random
from typing import Any

import numpy as np
import torch

_WORDS = 2**15  # from the saved state to its landmark
_PHILOX_BYTES = 16  # the state of a GPU's generator: a seed, and the count of its draws


def landmark_of(state: Any) -> int | None:
    """`state` is what a `GeneratorAdapter` reads. None for a kind that cannot be run ahead."""
    if isinstance(state, torch.Tensor) and state.numel() == _PHILOX_BYTES:
        return int.from_bytes(bytes(state.tolist()), "little")
    pairs = _pairs_ahead(state)
    return None if pairs is None else int(pairs[-1])


def advance_of(landmark: int, state: Any) -> int | None:
    """The words that it has drawn since the save. None if it has not gone on from there."""
    if isinstance(state, torch.Tensor) and state.numel() == _PHILOX_BYTES:
        saved_draws, saved_seed = divmod(landmark, 2**64)
        draws, seed = divmod(landmark_of(state) or 0, 2**64)
        return draws - saved_draws if seed == saved_seed and draws >= saved_draws else None
    pairs = _pairs_ahead(state)
    if pairs is None:
        return None
    places = np.flatnonzero(pairs == np.uint64(landmark % 2**64))
    return len(pairs) - 1 - int(places[0]) if len(places) else None


def _pairs_ahead(state: Any) -> np.ndarray | None:
    """The next words of a copy of the generator, each joined with its successor."""
    if isinstance(state, torch.Tensor):
        if state.numel() != torch.default_generator.get_state().numel():
            return None
        twin = torch.Generator().set_state(state)
        words = torch.empty(_WORDS, dtype=torch.int32, device="cpu").random_(generator=twin).numpy()
    elif isinstance(state, tuple) and not isinstance(state[0], str):
        (python := random.Random(0)).setstate(state)
        words = np.frombuffer(python.randbytes(4 * _WORDS), np.uint32)
    else:
        kind = state[0] if isinstance(state, tuple) else state["bit_generator"]
        if not hasattr(np.random, kind):
            return None
        bits = getattr(np.random, kind)(0)
        bits.state = state
        words = bits.random_raw(_WORDS)
    words = words.astype(np.uint64)
    return (words[:-1] << np.uint64(32)) ^ words[1:]
