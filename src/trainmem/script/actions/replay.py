"""Replay the reference's gradients, so that rounding noise cannot grow.

At each step a run's gradients are compared with the reference's and then replaced by them. The
same is done with weights, buffers and averages after the update. So every update starts from the
reference's state, and differs by one update's rounding unless some state was lost.
"""

import base64
import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainmem.observe.tracking.averages import Averages
from trainmem.observe.tracking.records import UpdateRecord
from trainmem.script.actions.snapshots import Store
from trainmem.script.events import Recorded, Replayed
from trainmem.script.process.identity import Process
from trainmem.script.protocol import SKETCH
from trainmem.script.tracking.updates import only_creates_slots
from trainmem.state.compare import identical
from trainmem.state.in_place import write_into
from trainmem.state.optimizers import held_parameters
from trainmem.state.values import local

MOST_BYTES, LEAST_UPDATES, MOST_UPDATES = 2**30, 3, 200  # kept, on each rank


class Replay(ABC):
    """Finds each step's gradients, in the same order in every run."""

    def __init__(self, process: Process) -> None:
        self.process, self.active = process, True
        self._update, self._steps = 1, 0
        self._seen: dict[int, tuple[Tensor, int]] = {}

    def before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        """An optimizer's pre-hook. With a closure, the gradients exist only once it has run."""
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if not self.active:
            return None
        if not callable(closure):
            self._see(optimizer)
            return None

        def then_see() -> Any:
            loss = closure()
            self._see(optimizer)
            return loss

        if kwargs.get("closure"):
            return args, {**kwargs, "closure": then_see}
        return (args[0], then_see, *args[2:]), kwargs

    def _see(self, optimizer: Any) -> None:
        with self.process.unwatched():
            parameters = held_parameters(optimizer)
            # A wrapper and the optimizer inside it get the same gradients.
            new = [p.grad is None or self._is_new(p.grad) for p in parameters]
            if any(new) and not only_creates_slots(optimizer):
                self._steps += 1
                gradients = [p.grad if n else None for p, n in zip(parameters, new, strict=True)]
                self.on_gradients(
                    f"gradients-{self._update}-{self._steps}.pt", parameters, gradients
                )
            self._seen = {id(g): (g, g._version) for p in parameters if (g := p.grad) is not None}

    def _is_new(self, gradient: Tensor) -> bool:
        return self._seen.get(id(gradient), (None, -1))[1] != gradient._version

    def after_update(self, record: UpdateRecord, averages: Averages) -> None:
        if self.active:
            self.on_update(self._update, *record.tensors(), averages.tensors)
            self._update, self._steps, self._seen = self._update + 1, 0, {}

    @abstractmethod
    def on_gradients(self, name: str, parameters: list[Tensor], gradients: list[Any]) -> None: ...

    @abstractmethod
    def on_update(
        self, number: int, weights: list[Tensor], buffers: list[Tensor], averages: dict[str, Any]
    ) -> None: ...


class ReplayRecorder(Replay):
    """In the training run: keeps what a resume will replay, until the disk budget is spent."""

    _bytes = 0

    def _put(self, name: str, value: Any) -> None:
        self._bytes += Store(self.process.plan.out, self.process.rank).put(name, value)

    def on_gradients(self, name: str, parameters: list[Tensor], gradients: list[Any]) -> None:
        self._put(name, gradients)

    def on_update(
        self, number: int, weights: list[Tensor], buffers: list[Tensor], averages: dict[str, Any]
    ) -> None:
        by_path = {name.rpartition("#")[0]: found for name, found in reversed(averages.items())}
        self._put(f"update-{number}.pt", (weights, buffers, by_path))
        spent = self._bytes > MOST_BYTES and number >= LEAST_UPDATES
        self.active = number < MOST_UPDATES and not spent
        self.process.channel.send(Recorded(number, full=not self.active))


class _Gap:
    """Sums up the differences of some tensors from the reference's."""

    def __init__(self, kind: str) -> None:
        self.kind, self.squares, self.size, self.slack = kind, 0.0, 0.0, 0.0
        self.sketch = np.zeros(SKETCH)

    def add(self, ours: Any, theirs: Any) -> None:
        if theirs is None or ours is None or local(ours).shape != theirs.shape:
            present = (local(t).to_dense() for t in (ours, theirs) if t is not None)
            self.squares += math.inf if any(tensor.any() for tensor in present) else 0
            return
        reference, self.sketch = _flat(theirs), np.roll(self.sketch, 7)
        size = float(reference.nan_to_num(0, 0, 0).square().sum())
        if theirs.is_floating_point():
            self.size += size
            self.slack += size * _roundings(self.kind, theirs) ** 2
        if not identical(theirs, ours):
            flat = _flat(ours)
            gap = (flat - reference).masked_fill_(flat.isclose(reference, 0, 0, equal_nan=True), 0)
            self.squares += float(gap.square().sum().nan_to_num(math.inf, math.inf))
            # Summed into a few columns, rounding noise keeps its norm. So the audit can tell how
            # far two resumes are from each other, though neither has kept its tensors.
            padded = torch.nn.functional.pad(gap.nan_to_num(0, 0, 0), (0, -len(gap) % SKETCH))
            self.sketch += padded.view(-1, SKETCH).sum(0).numpy()

    def add_all(self, ours: list[Any], theirs: list[Any]) -> "_Gap":
        if len(ours) != len(theirs):
            self.squares = math.inf
        for pair in zip(ours, theirs, strict=False):
            self.add(*pair)
        return self


def _flat(tensor: Tensor) -> Tensor:
    dense = local(tensor).detach().to_dense().cpu()
    return (torch.view_as_real(dense) if dense.is_complex() else dense).double().reshape(-1)


def _roundings(kind: str, tensor: Tensor) -> float:
    """The relative gap of a few last bits in a weight, or of a sum taken in another order."""
    eps = torch.finfo(tensor.dtype).eps
    if kind == "weights":
        return eps * min(1.0, 4 / math.sqrt(max(1, tensor.numel())))
    return min(16 * eps, 0.02)


def _overwrite(ours: list[Tensor], theirs: list[Tensor]) -> None:
    if [local(tensor).shape for tensor in ours] == [tensor.shape for tensor in theirs]:
        for live, value in zip(ours, theirs, strict=True):
            if not identical(value, live):
                write_into(live, value)


class Replayer(Replay):
    """In a resume: measures each gap, and then closes it."""

    def __init__(self, process: Process) -> None:
        super().__init__(process)
        self._gradients = _Gap("gradients")

    def _get(self, name: str) -> Any:
        return Store(self.process.plan.details, self.process.rank).get(name)

    def on_gradients(self, name: str, parameters: list[Tensor], gradients: list[Any]) -> None:
        theirs = self._get(name) or []
        self._gradients.add_all(gradients, theirs)
        for parameter, ours, value in zip(parameters, gradients, theirs, strict=False):
            if ours is None or value is None:
                continue
            if ours.layout is torch.strided:
                _overwrite([ours], [value])
            elif ours.shape == value.shape:
                parameter.grad = value.to(ours.device, copy=True)

    def on_update(
        self, number: int, weights: list[Tensor], buffers: list[Tensor], averages: dict[str, Any]
    ) -> None:
        plan = self.process.plan
        their_weights, their_buffers, their_averages = self._get(f"update-{number}.pt")
        gaps = [self._gradients, _Gap("buffers").add_all(buffers, their_buffers)]
        for path in plan.averages:
            theirs = their_averages.get(path, [])
            found = [some for name, some in averages.items() if name.rpartition("#")[0] == path]
            # Of several access paths, one may lead to a loaded checkpoint's stale copy.
            tried = [(_Gap("averages").add_all(some, theirs), some) for some in found if theirs]
            gap, ours = min(tried, key=lambda each: each[0].squares, default=(_Gap("averages"), []))
            gaps.append(gap)
            _overwrite(ours, theirs)
        padded = [*weights, *[None] * len(their_weights)]
        gaps += [
            _Gap("weights").add_all([a], [b]) for a, b in zip(padded, their_weights, strict=False)
        ]
        _overwrite(weights, their_weights)
        _overwrite(buffers, their_buffers)
        columns = ([math.sqrt(getattr(g, n)) for g in gaps] for n in ("squares", "size", "slack"))
        sketches = np.stack([gap.sketch for gap in gaps]).astype("<f4").tobytes()
        kinds, encoded = [gap.kind for gap in gaps], base64.b64encode(sketches).decode()
        self.process.channel.send(
            Replayed(kinds, next(columns), next(columns), next(columns), encoded)
        )
        self._gradients, self.active = _Gap("gradients"), number < plan.replay
