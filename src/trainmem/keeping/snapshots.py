"""Take what is to be kept, at once. It can be written later, and by another thread."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from trainmem.keeping.epochs import Mark
from trainmem.keeping.kept import FirstPass, Kept, LoaderKey, Statement, Values
from trainmem.keeping.loaders import Loaders
from trainmem.keeping.values import ValueReader
from trainmem.observe.compat.fsdp import as_sharded
from trainmem.state.checksums import checksums
from trainmem.state.optimizers import held_parameters
from trainmem.state.sampling import spread
from trainmem.state.values import local

Weights = list[tuple[list[int], str]]
_NAMING_WEIGHTS = 4


@dataclass(eq=False)
class Snapshot:
    values: Values
    marks: list[Mark]
    with_workers: list[LoaderKey]
    weights: Weights = field(default_factory=list)
    first_pass: FirstPass | None = None
    is_early: bool = False
    is_initial: bool = False

    def kept(self, ranks: int, goes_on_at: Statement | None) -> Kept:
        places = [mark.place() for mark in self.marks]
        return Kept(
            ranks,
            self.weights,
            self.values,
            places,
            self.with_workers,
            goes_on_at,
            self.first_pass,
            self.is_early,
            self.is_initial,
        )


def take(values: ValueReader, loaders: Loaders) -> Snapshot:
    marks = [feed.mark() for feed in loaders.feeding.values()]
    running = {key for key, feed in loaders.feeds.items() if feed.has_workers_running}
    return Snapshot(values.read(), marks, [*running | loaders.had_workers])


def naming_weights(optimizers: Collection[Any]) -> Weights:
    """A few whole tensors tell one save from another, and no checkpoint has to be read."""
    return _described(list(spread(_trained(optimizers), _NAMING_WEIGHTS)))


def weights_like(optimizers: Collection[Any], shapes: Collection[tuple[int, ...]]) -> set[str]:
    """The checksums of those of these shapes. A resume may hold its weights in another order."""
    with as_sharded():
        alike = [weight for weight in _trained(optimizers) if tuple(local(weight).shape) in shapes]
    return {checksum for _, checksum in _described(alike)}


def _trained(optimizers: Collection[Any]) -> list[Tensor]:
    weights = (weight for optimizer in optimizers for weight in held_parameters(optimizer))
    return [weight for weight in weights if weight.requires_grad and local(weight).numel()]


def _described(weights: list[Tensor]) -> Weights:
    with as_sharded():
        shards = [local(weight).detach() for weight in weights]
        return [(list(s.shape), c) for s, c in zip(shards, checksums(shards), strict=True)]
