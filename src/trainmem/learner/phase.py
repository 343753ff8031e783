"""A phase of training: its batches, and the hyperparameters that hold while it lasts."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from trainmem.errors import InputError, check_choice, check_phase_length
from trainmem.learner.batches import listed
from trainmem.learner.clipping import clipped_at
from trainmem.learner.settings import CLIP, Setting
from trainmem.learner.source import NEXT
from trainmem.state.optimizers import innermost
from trainmem.stats.arguments import check_number


class Draw(NamedTuple):
    """What keys the random numbers of a phase. It never names the branch."""

    seed: int
    repeats: Sequence[int]
    phase: str


class Phase:
    """Batches with hyperparameters of their own, as in `Phase(batches, lr=0.02, momentum=0.9)`.

    A keyword is a field of the optimizer's parameter groups; `momentum` is also Adam's β₁.
    A list gives one value for each group. The overrides end with the phase, and a scheduler
    goes on counting beneath them.

    Args:
        batches: The batches, or how many to draw from the Learner's `data`.
        **overrides: Fields of the parameter groups, with their values in this phase.

    Example:
        >>> import trainmem as tm
        >>> len(tm.Phase(5, lr=0.02))
        5
    """

    def __init__(self, batches: Iterable[Any] | int, **overrides: Any) -> None:
        if isinstance(batches, int | np.integer):
            check_phase_length("A phase's length", int(batches))
            batches = [NEXT] * int(batches)
        self.batches = listed(batches, "A phase")
        self.overrides = overrides
        self._first = 0  # the place of batches[0] in the whole phase
        self._factors: Sequence[float] | None = None  # on the learning rate, step by step
        self._scheduled = True
        self._settings: Sequence[Setting] = ()

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)


class Step(NamedTuple):
    index_in_phase: int
    batch: Any
    overrides: dict[str, Any]
    factor: float
    scheduled: bool
    settings: Sequence[Setting] = ()


def as_phase(given: Any, what: str) -> Phase:
    if isinstance(given, Phase):
        return given
    try:
        return Phase(given)
    except InputError as error:
        raise InputError(str(error).replace("A phase", what, 1)) from None


def steps(phase: Phase) -> list[Step]:
    factors = phase._factors or [1.0] * len(phase)
    return [
        Step(index, batch, phase.overrides, factor, phase._scheduled, phase._settings)
        for index, (batch, factor) in enumerate(zip(phase, factors, strict=True), phase._first)
    ]


def window(phase: Phase, start: int, stop: int) -> Phase:
    """A part of the phase, which draws the random numbers that it would draw in the whole."""
    part = copy.copy(phase)
    part.batches, part._first = phase.batches[start:stop], phase._first + start
    part._factors = phase._factors and phase._factors[start:stop]
    return part


def scaled(phase: Phase, factors: Sequence[float], *, scheduled: bool = True) -> Phase:
    """The phase with each step's learning rate multiplied; schedulers rest unless `scheduled`."""
    result = copy.copy(phase)
    result._factors = [step.factor * f for step, f in zip(steps(phase), factors, strict=True)]
    result._scheduled = phase._scheduled and scheduled
    return result


def with_settings(phase: Phase, settings: Sequence[Setting]) -> Phase:
    result = copy.copy(phase)
    result._settings = (*phase._settings, *settings)
    return result


def groups_of(optimizers: Sequence[Any]) -> list[dict[str, Any]]:
    cores = [core for optimizer in optimizers for core in innermost(optimizer)]
    return [group for core in cores for group in core.param_groups]


def changes(groups: Sequence[dict[str, Any]], step: Step) -> list[dict[str, Any]]:
    """For each parameter group, the fields that the step sets."""
    changed: list[dict[str, Any]] = [{} for _ in groups]
    for field, given in step.overrides.items():
        _check_override(groups, field, given)
        for index, group in enumerate(groups):
            value = given[index] if isinstance(given, list) else given
            if isinstance(value, str) and not isinstance(group.get(field, 0), str | None):
                check_number(field, value)
            if field in group:
                changed[index][field] = value
            elif field == "momentum" and "betas" in group:
                changed[index]["betas"] = (value, *group["betas"][1:])
    for setting in step.settings:
        so_far = [group | fields for group, fields in zip(groups, changed, strict=True)]
        for fields, more in zip(changed, setting.fields(so_far), strict=True):
            fields.update(more)
    if step.factor != 1:
        for group, fields in zip(groups, changed, strict=True):
            fields["lr"] = fields.get("lr", group["lr"]) * step.factor
    return changed


def _check_override(groups: Sequence[dict[str, Any]], field: str, given: Any) -> None:
    fields = {name for group in groups for name in group} - {"params", "param_names"}
    check_choice(
        "hyperparameter", field, sorted(fields | {"momentum"} if "betas" in fields else fields)
    )
    if isinstance(given, list) and len(given) != len(groups):
        raise InputError(f"{field} lists {len(given)} values for {len(groups)} parameter groups.")


def _clipping(optimizers: Sequence[Any], step: Step) -> AbstractContextManager[None]:
    for setting in step.settings:
        if setting.name == CLIP:
            return clipped_at(setting.value, [core for o in optimizers for core in innermost(o)])
    return nullcontext()


@contextmanager
def overridden(optimizers: Sequence[Any], schedulers: Sequence[Any], step: Step) -> Iterator[None]:
    """Apply the step's overrides to the live optimizers, and take them back afterwards."""
    if not (step.overrides or step.settings) and step.factor == 1 and step.scheduled:
        yield
        return
    groups = groups_of(optimizers)
    originals: list[dict[str, Any]] = []

    def apply() -> None:
        for group, fields in zip(groups, changes(groups, step), strict=True):
            originals.append({field: group[field] for field in fields})
            group.update(fields)

    def undo() -> None:
        for group, fields in zip(groups, originals, strict=False):
            group.update(fields)
        originals.clear()

    def unseen_by(advance: Any) -> Any:
        # Most schedulers compute the next rate from the group's present one.
        def step_scheduler(*arguments: Any, **named: Any) -> None:
            if step.scheduled:
                undo()
                advance(*arguments, **named)
                apply()

        return step_scheduler

    with ExitStack() as stack:
        stack.callback(undo)
        for scheduler in schedulers:
            scheduler.step = unseen_by(scheduler.step)
            stack.callback(delattr, scheduler, "step")
        stack.enter_context(_clipping(optimizers, step))
        apply()
        yield
