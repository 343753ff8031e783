"""Rerun a window of updates, with some left out or changed, and read the losses along it."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from trainmem.errors import InputError
from trainmem.learner.batches import private_copy
from trainmem.learner.loop import LoopEngine
from trainmem.learner.phase import Step, overridden
from trainmem.learner.scoring import evaluating
from trainmem.observe.patches import Patches
from trainmem.state.optimizers import innermost
from trainmem.state.ranks import gathered, is_in_lockstep
from trainmem.state.rng import preserved, reseed, seed_for
from trainmem.state.snapshot import State
from trainmem.state.values import local

_MOST_READ = 8  # batches of the probe, which is read after every update


@dataclass
class BranchCourse:
    """`probe` has a row before the first update and one after each. The rest go by update."""

    probe: np.ndarray  # (reading, batch)
    loss: np.ndarray
    gradient: np.ndarray  # its norm, as the optimizer gets it
    rate: np.ndarray
    states: dict[int, State] = field(default_factory=dict)  # by reading

    def copy(self) -> "BranchCourse":
        return BranchCourse(
            self.probe.copy(), self.loss.copy(), self.gradient.copy(), self.rate.copy()
        )


@dataclass(frozen=True)
class Intervention:
    skip: Collection[int] = ()
    clip: float | None = None
    rates: Mapping[int, float] = field(default_factory=dict)  # factors, by update
    keep: Collection[int] = ()  # the readings at which to keep the state
    stops: bool = False  # at the last of those


class Window:
    """`updates` has the batches of each update."""

    def __init__(self, loop: LoopEngine, updates: Sequence[Sequence[Any]]) -> None:
        self.loop = loop
        self.updates = updates
        self.replayed = 0  # updates
        self._learner = loop.learner
        self._replay = getattr(loop.learner, "replay", None)
        self._probe = [chunk.batch for chunk in loop.probe[:_MOST_READ]]
        loop.load(loop.base)
        first = self._read()
        # A later batch may be a bad one too, and would then be all that the mean shows.
        self._sound = np.isfinite(first) & (np.abs(first) <= 10 * np.nanmedian(np.abs(first)))
        if not self._sound.any():
            raise InputError("The loss is not finite before the first update; begin earlier.")
        self._first = first[self._sound]

    def run(
        self,
        plan: Intervention,
        start: int = 0,
        state: State | None = None,
        like: BranchCourse | None = None,
    ) -> BranchCourse:
        """From `state` at reading `start`. What comes before that is taken from `like`."""
        count = len(self.updates)
        blank = np.full(count, math.nan)
        course = (
            like or BranchCourse(np.tile(self._first, (count + 1, 1)), blank, blank, blank)
        ).copy()
        self.loop.load(self.loop.base if state is None else state)
        for index in range(start, count + 1):
            if index in plan.keep:
                course.states[index] = self.loop.capture(0)
            if plan.stops and index == max(plan.keep):
                break
            if plan.stops:
                self._update(index, plan)
                continue
            if index > start or state is not None:
                course.probe[index] = self._read()[self._sound]
            if index < count:
                figures = self._update(index, plan)
                course.loss[index], course.gradient[index], course.rate[index] = figures
        return course

    def _read(self) -> np.ndarray:
        learner, loop = self._learner, self.loop
        with preserved(learner.generators), evaluating(learner.modules.values()):
            reseed(loop.generators, 0)
            for optimizer in loop.swapping:
                optimizer.eval()
            losses = [
                learner.loss(learner.model, private_copy(b, loop.device)) for b in self._probe
            ]
            for optimizer in loop.swapping:
                optimizer.train()
        return np.array(list(map(float, losses)))

    def _update(self, index: int, plan: Intervention) -> tuple[float, float, float]:
        """Its training loss, its gradient's norm and its rate."""
        learner = self._learner
        if index in plan.skip:  # the schedule goes on, as if the script had dropped the batch
            if self._replay:
                self._replay.skip()
            else:
                for scheduler in learner.schedulers:
                    scheduler.step()
            return math.nan, math.nan, math.nan
        self.replayed += 1
        step = Step(index, None, {}, plan.rates.get(index, 1.0), True)
        with (
            self._observed(plan.clip) as seen,
            overridden(learner.optimizers, learner.schedulers, step),
        ):
            for number, batch in enumerate(self.updates[index]):
                copied = private_copy(batch, self.loop.device)
                if self._replay:
                    self._replay.step(None, copied, own_rng=True)
                else:
                    reseed(self.loop.generators, seed_for("spike", index, number))
                    self.loop.stepper.step(copied)
        loss = float(np.mean(gathered(sum(seen["loss"]))))
        return loss, max(seen["gradient"], default=math.inf), max(seen["rate"], default=math.nan)

    @contextmanager
    def _observed(self, clip: float | None) -> Iterator[dict[str, list[float]]]:
        seen: dict[str, list[float]] = {"loss": [], "gradient": [], "rate": []}
        scaler = self._learner.scaler

        def before_backward(loss: Any, *_: Any, **__: Any) -> None:
            if isinstance(loss, torch.Tensor) and loss.numel() == 1:
                seen["loss"].append(
                    float(local(loss).detach()) / (scaler.get_scale() if scaler else 1)
                )

        def before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
            def measured(closure: Any = None) -> Any:
                loss = closure() if closure else None
                seen["gradient"].append(_clipped(optimizer, clip))
                seen["rate"].append(max(float(g.get("lr") or 0) for g in optimizer.param_groups))
                return loss

            if closure := kwargs.get("closure") or next(iter(args[1:]), None):
                return args[:1], {"closure": lambda: measured(closure)}
            return measured()

        patches = Patches()
        with ExitStack() as stack:
            stack.callback(patches.undo)
            patches.before(torch.autograd, "backward", before_backward)
            for core in (
                core for optimizer in self._learner.optimizers for core in innermost(optimizer)
            ):
                stack.enter_context(core.register_step_pre_hook(before_step))
            yield seen


def _clipped(optimizer: Any, most: float | None) -> float:
    """The norm of its gradients, which are then scaled down to `most` if they exceed it."""
    held = [
        p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None
    ]
    norm = math.hypot(*(float(local(gradient).detach().to_dense().norm()) for gradient in held))
    if is_in_lockstep() and any(local(gradient) is not gradient for gradient in held):
        norm = math.hypot(*gathered(norm))
    norm = gathered(norm)[0]
    if most is not None and norm > most:
        for gradient in held:
            local(gradient).detach().mul_(most / norm)
    return norm
