"""Random generators of torch, NumPy and `random`: reading, restoring and seeding them."""

import hashlib
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from trainmem.state.carriers import Key

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def global_generators() -> dict[str, Any]:
    """The generators that code draws from when it names none."""
    found = {"torch": torch.default_generator, "numpy": np.random, "random": random}
    if torch.cuda.is_initialized():
        found.update((f"torch.cuda:{i}", g) for i, g in enumerate(torch.cuda.default_generators))
    return found


class GeneratorAdapter:
    """Holds one generator. The modules `random` and `numpy.random` stand for their own."""

    def __init__(self, generator: Any, owner: str) -> None:
        self.generator, self.key = generator, Key("rng", owner)

    def read(self) -> dict[Key, Any]:
        if isinstance(self.generator, np.random.Generator):
            return {self.key: self.generator.bit_generator.state}
        getter = getattr(self.generator, "get_state", None) or self.generator.getstate
        return {self.key: getter()}

    def write(self, values: Mapping[Key, Any]) -> None:
        if isinstance(self.generator, np.random.Generator):
            self.generator.bit_generator.state = values[self.key]
        else:
            (getattr(self.generator, "set_state", None) or self.generator.setstate)(
                values[self.key]
            )


def generator_adapters(generators: Mapping[str, Any]) -> list[GeneratorAdapter]:
    return [GeneratorAdapter(generator, name) for name, generator in generators.items()]


@contextmanager
def preserved(generators: Mapping[str, Any]) -> Iterator[None]:
    adapters = generator_adapters(generators)
    before = {key: state for adapter in adapters for key, state in adapter.read().items()}
    try:
        yield
    finally:
        for adapter in adapters:
            adapter.write(before)


def seed_for(*key: object) -> int:
    """A seed that depends on the key alone, not on what was drawn before."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=4).digest())


def reseed(generators: Iterable[Any], seed: int) -> None:
    for generator in generators:
        if isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            generator.seed(seed)
