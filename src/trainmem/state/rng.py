"""Random generators of torch, NumPy and `random`: reading, restoring and seeding them."""

import hashlib
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np
import torch

from trainmem.state.carriers import Key

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class DeviceGenerator:
    """The default generator of a device whose backend has only functions for it, as MPS does."""

    def __init__(self, backend: Any, device: torch.device) -> None:
        self.backend, self.device = backend, device

    def get_state(self) -> torch.Tensor:
        return self.backend.get_rng_state(self.device)

    def set_state(self, state: torch.Tensor) -> None:
        self.backend.set_rng_state(state, self.device)

    def seed(self, seed: int) -> None:
        (getattr(self.backend, "manual_seed_all", None) or self.backend.manual_seed)(seed)


_device_generator = cache(DeviceGenerator)  # callers tell generators apart by identity


def global_generators() -> dict[str, Any]:
    """The generators that code draws from when it names none. This starts no accelerator."""
    generators = {"torch": torch.default_generator, "numpy": np.random, "random": random}
    for name, backend in _backends().items():
        if _started(backend):
            of_backend = getattr(backend, "default_generators", None) or [
                _device_generator(backend, torch.device(name, index))
                for index in range(backend.device_count() * hasattr(backend, "get_rng_state"))
            ]
            generators.update(
                (f"torch.{name}:{index}", generator) for index, generator in enumerate(of_backend)
            )
    return generators


def current_device() -> str | None:
    """The name in `global_generators` of the device that this process uses, if it uses one."""
    for name, backend in _backends().items():
        if _started(backend):
            return f"torch.{name}:{getattr(backend, 'current_device', int)()}"
    return None


def _backends() -> dict[str, Any]:
    names = ["cuda", "xpu", "mps"]
    with suppress(RuntimeError):  # older versions of torch raise where there is none
        if (accelerator := torch.accelerator.current_accelerator()) is not None:
            names.append(accelerator.type)
    return {name: getattr(torch, name) for name in names if hasattr(torch, name)}


def _started(backend: Any) -> bool:
    return bool((getattr(backend, "is_initialized", None) or backend.is_available)())


class GeneratorAdapter:
    """Holds one generator. The modules `random` and `numpy.random` stand for their own."""

    def __init__(self, generator: Any, owner: str, carrier: str = "rng") -> None:
        self.generator = generator
        self.key = Key(carrier, owner)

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


@contextmanager
def global_state_preserved() -> Iterator[None]:
    """Preserve the global generators, for a block that calls `torch.manual_seed` or starts a GPU.

    Until CUDA or XPU starts, it has no generator to save: torch only queues the latest seed.
    """
    waiting = [
        (backend, backend._lazy_seed_tracker, list(getattr(backend, "_queued_calls", ())))
        for backend in _backends().values()
        if hasattr(backend, "_lazy_seed_tracker") and not _started(backend)
    ]
    for backend, seeds, _ in waiting:
        backend._lazy_seed_tracker = type(seeds)()
    try:
        with preserved(global_generators()):
            yield
    finally:
        for backend, seeds, calls in waiting:
            backend._lazy_seed_tracker = seeds
            if _started(backend):  # it started under our seed; do what its start would have done
                backend.seed_all()
                states = [c for c in calls if "set_rng_state" in getattr(c[0], "__qualname__", "")]
                for call, _ in (*states, *filter(None, seeds.get_calls())):
                    call()


def seed_for(*key: object) -> int:
    """A seed that depends on the key alone, not on what was drawn before."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=4).digest(), "big")


def reseed(generators: Iterable[Any], seed: int) -> None:
    for generator in generators:
        if isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            generator.seed(seed)
