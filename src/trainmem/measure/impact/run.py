"""What does it cost to lose or shrink a part of the training state?"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from trainmem.errors import InputError, check_count
from trainmem.learner.editing import Unfit, checkpoint_bytes
from trainmem.learner.learner import Learner, OnBatch
from trainmem.learner.loop import LoopEngine
from trainmem.learner.phase import Phase, as_phase, with_settings
from trainmem.measure.changes.joining import change_from
from trainmem.measure.changes.parsing import parsed
from trainmem.measure.changes.state import (
    CHANGES,
    COMPRESSIONS,
    DATA,
    Change,
    Start,
    by_function,
    left_out,
    warmed_up,
)
from trainmem.measure.impact.result import ImpactResult
from trainmem.measure.paired import POINTS, Paired
from trainmem.measure.results.excess import CHANCE, LATER
from trainmem.measure.results.result import checked_margin
from trainmem.measure.runner.driver import Seeds, Source, measure
from trainmem.measure.runner.measurement import Branches, Cost, Drawn, Histories, Row
from trainmem.state.snapshot import State

Changes = str | Sequence[str] | Mapping[str, str | Callable[[Learner], Any]] | None


def impact(
    source: Source,
    data: Histories | Phase | int | DataLoader[Any],
    probe: Any,
    *,
    changes: Changes = None,
    metric: OnBatch | None = None,
    margin: float | None = None,
    warmup: int | None = None,
    points: int = POINTS,
    seeds: Seeds = None,
    repeats: int = 16,
    engine: str = "auto",
    out: str | Path | None = None,
) -> ImpactResult:
    """Train on from a changed state and from the kept one, and compare their held-out losses.

    Both branches get the same batches and the same random draws. A change is `harmful` if its
    excess loss is shown to exceed the margin at some step, `harmless` if it is shown never to,
    and else `unclear`.

    Args:
        source: A `Learner`, or a function `build(seed)` that returns a trained one.
        data: `data(rng)` returns the batches to train on, in an order drawn from `rng`. Or a
            `DataLoader`; or the number of batches from the Learner's own `data`.
        probe: Labelled, held-out batches, or a `Dataset`.
        changes: Built-in changes, or hyperparameters as in "lr*0.5 + beta2=0.95"; or a dict whose
            values are such strings, or functions `change(learner)` that edit the live objects. By
            default the usual ones that apply, such as "optimizer reset" and "optimizer in bf16".
        metric: `metric(model, batch)`, a number to judge by in place of the loss. Lower is better.
        margin: The excess that matters. By default the spread of the kept run's loss between
            data orders, and at least 1% of that loss.
        warmup: Steps of linear warm-up in the changes that have one. By default a tenth of the
            batches, and at least 2.
        points: The most steps after which the probe is read.
        seeds: A count or a list; 5 by default, and 1 for one `Learner`.
        repeats: Data orders for each seed.
        engine: "auto", "loop" or "batched".
        out: A run folder. Finished work is kept there, and the same call continues it.

    Returns:
        A result that prints a decision. `verdicts` has each change's effect, peak and final
        excess, steps to recover and bytes saved; `summary` has the excess after each step.

    Example:
        >>> import torch, trainmem as tm
        >>> model = torch.nn.Linear(4, 3)
        >>> learner = tm.Learner(model, torch.optim.SGD(model.parameters(), lr=0.1))
        >>> x = torch.randn(200, 4)
        >>> rows = torch.utils.data.TensorDataset(x[:100], x[:100, :3].argmax(1))
        >>> data, probe = tm.histories.batches(rows, steps=3), [(x[100:], x[100:, :3].argmax(1))]
        >>> spoil = {"halved": lambda learner: learner.model.weight.data.div_(2)}
        >>> result = tm.impact(learner, data, probe, changes=spoil, repeats=2)
        >>> result.summary["step"].tolist()
        [1, 2, 3]
    """
    given = data
    if isinstance(given, int | Phase | DataLoader):
        data = lambda rng: given  # noqa: E731
    elif not callable(data):
        raise InputError(
            "data must be a function of a numpy Generator that returns a list of batches, such as "
            "tm.histories.batches(dataset, steps=50), so that each repeat gets another order."
        )
    assert callable(data)
    return measure(
        ImpactResult,
        Impact(data, changes=changes, metric=metric, warmup=warmup, points=points),
        source,
        probe,
        analysis=checked_margin(margin),
        seeds=seeds,
        repeats=repeats,
        engine=engine,
        out=out,
    )


class Impact(Paired):
    name = "impact"
    not_usual: Collection[str] = COMPRESSIONS

    def __init__(
        self,
        histories: Histories,
        *,
        changes: Changes = None,
        metric: OnBatch | None = None,
        warmup: int | None = None,
        points: int = POINTS,
    ) -> None:
        super().__init__(histories, metric, points)
        check_count("warmup", 2 if warmup is None else warmup, 2)
        self.warmup, self.asked = warmup, None if changes is None else _named(changes)
        self.changes: dict[str, Change] = {}

    def settings(self) -> dict[str, Any]:
        asked = self.asked or {}
        users_changes = [name for name, given in asked.items() if name != given]
        return {
            "changes": list(asked),
            "own": users_changes,
            "warmup": self.warmup,
            **super().settings(),
        }

    def phases(self, given: Any) -> Drawn:
        return self.with_placebo({DATA: as_phase(given, "What data(rng) returned")})

    def prepare(self, loop: LoopEngine) -> list[str]:
        super().prepare(loop)
        if self.asked is None:
            usual = {name: c for name, c in CHANGES.items() if name not in self.not_usual}
            self.changes = {name: change for name, change in usual.items() if change.applies(loop)}
            if parts := left_out(loop.learner, self.changes):
                if loop.is_from_command:
                    return []  # only a function could, and the command line has none
                loop.remarks.append(
                    f"No built-in change drops {' or '.join(parts)}; to price that, pass a "
                    "function in changes=."
                )
            return []
        for name, given in self.asked.items():
            is_function = callable(given)
            change = (
                Change(partial(by_function, given)) if is_function else change_from(given, loop)
            )
            self.changes[name] = change
            self.batchable &= change.batchable
        return []

    def cost(self, drawn: Drawn, trained: State) -> Cost:
        branches = 1 + len(self.changes)
        return Cost(branches * len(drawn[DATA]), branches * len(self.steps), states=4)

    def rows(self, run: Branches) -> list[Row]:
        phases = [drawn[DATA] for drawn in run.drawn]
        kept, stalled = self.reference(run, phases, DATA)
        common = {"stalled": stalled, "checkpoint_bytes": checkpoint_bytes(run.engine.loop.base)}
        rows: list[Row] = []
        for name in self.changes:
            start, changed_phases = self.changed(name, run, phases)
            is_same = start.state is run.start and changed_phases == phases and not start.redraws
            key = "redrawn" if start.redraws else "b"
            losses = kept if is_same else self.losses(run, start.state, changed_phases, key)
            about = {"bytes_saved": start.bytes_saved, "note": start.note, **common}
            rows.append({"change": name, **self.row(losses, kept), **about})
            del start  # before the next one is made
        return rows

    def changed(self, name: str, run: Branches, phases: list[Phase]) -> tuple[Start, list[Phase]]:
        """How this change's branch begins, and what it trains on."""
        change = self.changes[name]
        try:
            start = change.start(run)
        except Unfit as reason:
            raise InputError(f"The change {name!r} cannot be measured: {reason}.") from None
        if start.warm:
            phases = [warmed_up(phase, self.warmup, self.accumulate) for phase in phases]
        if change.settings:
            phases = [with_settings(phase, change.settings) for phase in phases]
            start = start._replace(note=LATER)
        elif not start.note and _moves_the_schedule(run.start, start.state):
            start = start._replace(note=LATER)
        elif start.redraws and start.state is run.start:
            start = start._replace(note=CHANCE)
        return start, phases


def _moves_the_schedule(kept: State, changed: State) -> bool:
    """A scheduler's own state decides rates far beyond any branch."""
    states = [
        State({key: v for key, v in state.only("schedule").items() if not key.slot})
        for state in (kept, changed)
    ]
    return bool(states[0].differences(states[1]))


def _named(changes: Any) -> dict[str, Any]:
    if isinstance(changes, str):
        changes = [changes]
    if isinstance(changes, Sequence) and all(isinstance(name, str) for name in changes):
        changes = {name: name for name in changes}
    if not (isinstance(changes, Mapping) and changes):
        raise InputError(
            "changes must be a list of strings such as 'optimizer reset' and 'lr*0.5', or"
            " a dict such as {'name': function}."
        )
    for given in changes.values():
        if not callable(given):
            parsed(str(given))
    return {str(name): given for name, given in changes.items()}
