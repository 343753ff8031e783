"""Give a resume other random draws, to see what chance alone does to the loss."""

from typing import Any

from trainmem.launch.process.store import SnapshotStore
from trainmem.observe.discovery.live import global_adapters
from trainmem.state.rng import global_generators, reseed


class DrawKeeper:
    """In the training run: keeps the global generators' states at each backward pass."""

    def __init__(self, store: SnapshotStore) -> None:
        self._store = store
        self._count = 0

    def before_pass(self) -> None:
        pass

    def before_backward(self) -> None:
        self._count += 1
        states = {name: adapter.read() for name, adapter in global_adapters().items()}
        self._store.put(f"draws-{self._count}.pt", states)


class Redrawer(DrawKeeper):
    """Other draws from each forward pass to its backward pass, and the reference's in between.

    So dropout differs, while a generator that also chooses the batches chooses the same.
    """

    def __init__(self, store: SnapshotStore, seed: int) -> None:
        super().__init__(store)
        self._seed = seed
        self._passes = 0

    def before_pass(self) -> None:
        self._passes += 1
        reseed(global_generators().values(), (self._seed << 20) + self._passes)

    def before_backward(self) -> None:
        self._count += 1
        states: dict[str, Any] = self._store.get(f"draws-{self._count}.pt") or {}
        for name, adapter in global_adapters().items():
            if name in states:
                adapter.write(states[name])
