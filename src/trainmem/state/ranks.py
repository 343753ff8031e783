"""This process's place in its process group, and how ranks that measure together agree."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

import torch.distributed as dist

Value = TypeVar("Value")
_lockstep = ContextVar("lockstep", default=False)


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank_and_count() -> tuple[int, int]:
    """Asking for it joins no collective."""
    return (dist.get_rank(), dist.get_world_size()) if has_group() else (0, 1)


@contextmanager
def in_lockstep(wanted: bool = True) -> Iterator[None]:
    """Every rank runs the block, and takes each decision in it from what `gathered` gives."""
    token = _lockstep.set(wanted and rank_and_count()[1] > 1)
    try:
        yield
    finally:
        _lockstep.reset(token)


def is_in_lockstep() -> bool:
    return _lockstep.get()


def lockstep_rank() -> int:
    """0 for a process that measures alone."""
    return dist.get_rank() if is_in_lockstep() else 0


def gathered(value: Value) -> list[Value]:
    """Each rank's value in lockstep, and otherwise only this one."""
    if not is_in_lockstep():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group=_on_the_cpu(dist.group.WORLD))
    return values


@cache
def _on_the_cpu(world: Any) -> Any:
    return world if "gloo" in dist.get_backend(world) else dist.new_group(backend="gloo")
