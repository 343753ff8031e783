"""Batches from the Learner's own source, whose position is branched with the rest of the state."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import GeneratorType
from typing import Any

from torch.utils.data import DataLoader

from trainmem.errors import InputError
from trainmem.state.inventory import is_data_source
from trainmem.state.rng import GENERATORS, preserved

NAME = "data"  # of the source among the Learner's extras
NEXT = "the next batch of the Learner's data"  # stands for that batch in a phase


def check_source(source: Any) -> None:
    stateless = isinstance(source, DataLoader) and not hasattr(source, "state_dict")
    if stateless or isinstance(source, GeneratorType) or not is_data_source(source):
        raise InputError(
            f"The position of a {type(source).__name__} cannot be saved; data must be an iterator "
            "object, or an iterable with state_dict, such as torchdata's StatefulDataLoader."
        )


def endless(source: Any) -> Iterator[Any]:
    """From the source's present position on. An iterable starts a new pass when one ends."""
    if source is None:
        raise InputError(
            "A number of steps stands for batches from the Learner's own source; give the Learner "
            "data=, or pass a list of batches."
        )
    if hasattr(source, "__next__"):
        while (batch := next(source, NEXT)) is not NEXT:
            yield batch
    empty = 0
    while not hasattr(source, "__next__") and empty < 2:  # the position may be the end of a pass
        empty += 1
        for batch in source:
            empty = 0
            yield batch
    raise InputError("The Learner's data ran out of batches; take fewer steps.")


def _generators(source: Any) -> dict[str, Any]:
    return {n: v for n, v in getattr(source, "__dict__", {}).items() if isinstance(v, GENERATORS)}


@contextmanager
def loader_preserved(source: Any) -> Iterator[None]:
    """A load makes a loader forget its iterator, which the caller's loop may still be using."""
    if not isinstance(source, DataLoader):
        yield
        return
    parts = (source, source.sampler, source.dataset)
    generators = {f"{i}.{n}": g for i, p in enumerate(parts) for n, g in _generators(p).items()}
    before = dict(vars(source))
    with preserved(generators):
        try:
            yield
            source.state_dict()  # type: ignore[attr-defined]  # applies the last load to the data set
        finally:
            vars(source).clear()
            vars(source).update(before)
