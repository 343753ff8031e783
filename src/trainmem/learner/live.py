"""Keeps a measurement inside a training run from leaving traces in what snapshots do not hold."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from trainmem.state.compare import identical
from trainmem.state.frozen import BACKUP_BYTES
from trainmem.state.in_place import write_into

LARGE = 10_000  # entries; a container with more is data, and what is inside them is not copied
_TORCH_OWN = frozenset(vars(nn.Module()))
_measuring = ContextVar("measuring", default=False)


def is_measuring() -> bool:
    """For hooks on the model, to tell a branch's forward pass from the real run's."""
    return _measuring.get()


@contextmanager
def measuring() -> Iterator[None]:
    token = _measuring.set(True)
    try:
        yield
    finally:
        _measuring.reset(token)


@contextmanager
def attributes_restored(objects: Iterable[Any], tensors: bool = True) -> Iterator[None]:
    """Put back the objects' attributes, and the content of their lists, dicts and sets.

    A metric or a `training_step` appends to such lists. They are restored only at the end, so
    that the placebo still shows one that training depends on.
    """
    backup = _Backup(BACKUP_BYTES if tensors else -1)
    for live in objects:
        backup.add(vars(live), skip=_TORCH_OWN if isinstance(live, nn.Module) else frozenset())
    try:
        yield
    finally:
        backup.restore()


class _Backup:
    def __init__(self, room: int) -> None:
        self.containers: dict[int, tuple[Any, Any]] = {}
        self.tensors: dict[int, tuple[Tensor, Tensor]] = {}
        self.room = room

    def add(self, live: Any, skip: frozenset[str] = frozenset()) -> None:
        if isinstance(live, Tensor):
            plain = type(live) is Tensor and not (live.requires_grad or live.is_inference())
            size = live.numel() * live.element_size()
            if plain and size <= self.room and id(live) not in self.tensors:
                self.tensors[id(live)], self.room = (live, live.clone()), self.room - size
        elif isinstance(live, dict | list | set | deque) and id(live) not in self.containers:
            content = list(live.items() if isinstance(live, dict) else live)
            self.containers[id(live)] = (live, content)
            if len(content) <= LARGE:
                for item in content:
                    if not isinstance(live, dict):
                        self.add(item)
                    elif item[0] not in skip:
                        self.add(item[1])

    def restore(self) -> None:
        for live, content in self.containers.values():
            if list(_ids(live, live.items() if isinstance(live, dict) else live)) != list(
                _ids(live, content)
            ):
                live.clear()
                if isinstance(live, dict):
                    for name, value in content:
                        live[name] = value
                else:
                    (live.update if isinstance(live, set) else live.extend)(content)
        for tensor, copy in self.tensors.values():
            if tensor.shape == copy.shape and not identical(tensor, copy):
                write_into(tensor, copy)


def _ids(live: Any, content: Iterable[Any]) -> Iterator[Any]:
    return ((id(k), id(v)) for k, v in content) if isinstance(live, dict) else map(id, content)
