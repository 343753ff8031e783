"""What each CUDA graph does of an update. Python sees its calls only once, as they are captured."""

import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass
class CapturedUpdate:
    losses: list[Tensor] = field(default_factory=list)  # each replay fills them anew
    optimizers: list[Any] = field(default_factory=list)


class CapturedUpdates:
    def __init__(self) -> None:
        self._by_graph: weakref.WeakKeyDictionary[Any, CapturedUpdate] = weakref.WeakKeyDictionary()
        self._graph: weakref.ref[Any] | None = None  # whose capture began last
        self.has_unseen_steps = False  # in a capture that did not go through torch.cuda.CUDAGraph

    def begin(self, graph: Any, *_: Any, **__: Any) -> None:
        self._by_graph.pop(graph, None)
        self._graph = weakref.ref(graph)

    def of(self, graph: Any) -> CapturedUpdate | None:
        """None if it has neither a backward pass nor a step."""
        return self._by_graph.get(graph)

    def _current(self) -> CapturedUpdate | None:
        graph = self._graph() if self._graph else None
        return None if graph is None else self._by_graph.setdefault(graph, CapturedUpdate())

    def add_loss(self, loss: Tensor | None) -> None:
        if (captured := self._current()) and loss is not None:
            captured.losses.append(loss)

    def add_step(self, optimizer: Any) -> None:
        if captured := self._current():
            captured.optimizers.append(optimizer)
        else:
            self.has_unseen_steps = True
