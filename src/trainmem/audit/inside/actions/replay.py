"""Replay the reference's gradients, so that rounding noise cannot grow.

At each step a run's gradients are compared with the reference's and then replaced by them. The
same is done with weights, buffers and averages after the update. So every update starts from the
reference's state, and differs by one update's rounding unless some state was lost.
"""

from abc import ABC, abstractmethod
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from trainmem.audit.inside.actions.gaps import GapSum, Outline, replayed
from trainmem.launch.events import Recorded
from trainmem.launch.plans import RepairPlan
from trainmem.launch.process.identity import Process
from trainmem.launch.process.store import SMALL, size_of
from trainmem.observe.compat.pytorch import is_capturing
from trainmem.observe.frameworks import only_creates_slots
from trainmem.observe.tracking.averages import Averages
from trainmem.observe.tracking.records import UpdateRecord
from trainmem.state.divergence import average_path
from trainmem.state.in_place import write_into
from trainmem.state.optimizers import held_parameters
from trainmem.state.values import local

# What the reference keeps for the replay, on each rank. The result says how many updates that was.
_TIMES_THE_STATE = 2.4  # of the weights and the optimizer: seven updates' gradients, with Adam
_LEAST_BYTES = 2**25  # so that a small model gets many updates
LEAST_UPDATES = 3  # whatever they take: a gap must be able to come again
MOST_UPDATES = 200


class GradientReplay(ABC):
    """Finds each step's gradients, in the same order in every run."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self.active = True
        self._update = 1
        self._steps = 0  # in this update
        self._seen: dict[int, tuple[Tensor, int]] = {}  # by id: a gradient and its version

    def before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        """An optimizer's pre-hook. With a closure, the gradients exist only once it has run."""
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if not self.active or is_capturing():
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
        with self.process.unobserved():
            parameters = held_parameters(optimizer)
            # A wrapper and the optimizer inside it get the same gradients.
            new = [p.grad is None or self._is_new(p.grad) for p in parameters]
            if any(new) and not only_creates_slots(optimizer):
                self._steps += 1
                name = f"gradients-{self._update}-{self._steps}.pt"
                pairs = zip(parameters, new, strict=True)
                self.on_gradients(name, parameters, [p.grad if n else None for p, n in pairs])
            self._seen = {id(g): (g, g._version) for p in parameters if (g := p.grad) is not None}

    def _is_new(self, gradient: Tensor) -> bool:
        return self._seen.get(id(gradient), (None, -1))[1] != gradient._version

    def after_update(self, record: UpdateRecord, averages: Averages) -> None:
        if self.active:
            self.on_update(self._update, *record.tensors(), averages.tensors)
            self._update += 1
            self._steps = 0
            self._seen = {}

    @abstractmethod
    def on_gradients(self, name: str, parameters: list[Tensor], gradients: list[Any]) -> None: ...

    @abstractmethod
    def on_update(
        self, number: int, weights: list[Tensor], buffers: list[Tensor], averages: dict[str, Any]
    ) -> None: ...


class ReplayRecorder(GradientReplay):
    """In the training run: keeps what a resume will replay, until the disk budget is spent."""

    _bytes = 0
    optimizer_bytes = 0  # of its state, set at the sync point

    def on_gradients(self, name: str, parameters: list[Tensor], gradients: list[Any]) -> None:
        self._bytes += self.process.output.put(name, gradients, pooled_as=name)

    def on_update(
        self, number: int, weights: list[Tensor], buffers: list[Tensor], averages: dict[str, Any]
    ) -> None:
        by_path = {average_path(name): values for name, values in reversed(averages.items())}
        is_large = size_of(weights) > SMALL
        # Equal gradients give equal weights unless the step is noisy, which a sketch shows too.
        kept = [Outline.of(weight) for weight in weights] if is_large else weights
        name = f"update-{number}.pt"
        self._bytes += self.process.output.put(name, (kept, buffers, by_path), pooled_as=name)
        budget = max(_LEAST_BYTES, _TIMES_THE_STATE * (self.optimizer_bytes + size_of(weights)))
        has_room = self._bytes / number * (number + 1) <= budget or number < LEAST_UPDATES
        self.active = number < MOST_UPDATES and has_room
        self.process.channel.send(Recorded(number, is_large))


class Replayer(GradientReplay):
    """In a resume: measures each gap, and then closes it."""

    def __init__(self, process: Process, plan: RepairPlan) -> None:
        super().__init__(process)
        self._plan = plan
        self._gradients = GapSum("gradients")

    def _recorded(self, name: str) -> Any:
        return self.process.store(self._plan.details).get(name, pooled_as=name)

    def on_gradients(self, name: str, parameters: list[Tensor], gradients: list[Any]) -> None:
        recorded = self._recorded(name) or []
        self._gradients.add(gradients, recorded)
        for parameter, gradient, value in zip(parameters, gradients, recorded, strict=False):
            if gradient is None or value is None:
                continue
            if gradient.layout is torch.strided:
                _overwrite([gradient], [value])
            elif gradient.shape == value.shape:
                parameter.grad = value.to(gradient.device, copy=True)

    def on_update(
        self, number: int, weights: list[Tensor], buffers: list[Tensor], averages: dict[str, Any]
    ) -> None:
        right_weights, right_buffers, right_averages = self._recorded(f"update-{number}.pt")
        gaps = [self._gradients, GapSum("buffers").add(buffers, right_buffers)]
        for path in self._plan.averages:
            copies = [values for name, values in averages.items() if average_path(name) == path]
            gaps.append(_close_average(copies, right_averages.get(path, [])))
        for weight, right in zip_longest(weights[: len(right_weights)], right_weights):
            gaps.append(GapSum("weights").add([weight], [right]))
        _overwrite(weights, right_weights)
        _overwrite(buffers, right_buffers)
        self.process.channel.send(replayed(gaps))
        self._gradients = GapSum("gradients")
        self.active = number < self._plan.replay


def _close_average(copies: list[list[Tensor]], recorded: list[Tensor]) -> GapSum:
    """Of several access paths one may lead to a checkpoint's stale copy, so take the nearest."""
    if not (copies and recorded):
        return GapSum("average")
    gaps = [GapSum("average").add(values, recorded) for values in copies]
    nearest = min(range(len(gaps)), key=lambda index: gaps[index].squares)
    _overwrite(copies[nearest], recorded)
    return gaps[nearest]


def _overwrite(live: list[Tensor], recorded: list[Tensor]) -> None:
    if [local(tensor).shape for tensor in live] == [tensor.shape for tensor in recorded]:
        for tensor, value in zip(live, recorded, strict=True):
            if isinstance(value, Tensor):
                write_into(tensor, value)
