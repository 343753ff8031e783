"""What a measurement is: a way to draw one repeat, and a function of that repeat's branches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import torch

from trainmem.errors import InputError
from trainmem.learner.engine import SKIPPED, Engine, ScoringPlan
from trainmem.learner.loop import LoopEngine
from trainmem.learner.phase import Draw, Phase, as_phase, changes, steps, window
from trainmem.state.distances import widened
from trainmem.state.ranks import gathered
from trainmem.state.rng import global_generators, reseed, seed_for
from trainmem.state.snapshot import State
from trainmem.state.values import local

Drawn = dict[str, Phase]  # the phases of one repeat, by name
# A value is one for all replicas, or an array with one for each. A second axis makes several rows.
Row = Mapping[str, Any]
Histories = Callable[[np.random.Generator], Any]


class Cost(NamedTuple):
    """Of one repeat, roughly."""

    steps: int
    probes: int
    states: int  # alive at once
    responses: int = 0  # sets of probe outputs that are kept


@dataclass
class Branches:
    """The repeats that an engine works on at once."""

    engine: Engine
    seed: int
    repeats: Sequence[int]
    drawn: Sequence[Drawn]
    probe_noise: float = 0.0  # between two readings of one state under one seed

    def __post_init__(self) -> None:
        self.start = self.engine.start(len(self.repeats))

    def train(
        self, states: Sequence[State], name: str, *, key: str = "", part: range | None = None
    ) -> list[State]:
        """Train on the named phase, or a part of it. Phases with one `key` draw alike."""
        phases = [drawn[name] for drawn in self.drawn]
        if part is not None:
            phases = [window(phase, part.start, part.stop) for phase in phases]
        return self.engine.advance(states, phases, Draw(self.seed, self.repeats, key or name))

    def track(
        self, state: State, phases: Sequence[Phase], key: str, watch: ScoringPlan
    ) -> tuple[np.ndarray, State | None]:
        """As `Engine.track`. Branches with one `key` draw alike."""
        return self.engine.track(state, phases, Draw(self.seed, self.repeats, key), watch)

    def diverge(self) -> tuple[State, State]:
        """The states after A and after A′."""
        (a,), (a_prime,) = (self.train([self.start], name, key="a") for name in ("a", "a_prime"))
        return self.engine.for_evaluation(a), self.engine.for_evaluation(a_prime)

    def moved(self, before: State, after: State) -> np.ndarray:
        moved = np.zeros(len(self.repeats), dtype=bool)
        for key, weight in reversed(after.only("weights").items()):
            shard = local(weight)
            changed = (
                shard != local(before[key]) if key in before else torch.ones_like(shard).bool()
            )
            moved |= _by_replica(changed, len(moved)).any(1).cpu().numpy()
            if moved.all():
                break
        return np.any(gathered(moved), axis=0)

    def displacement(self, before: State, after: State) -> np.ndarray:
        """The Euclidean length of the change in the weights."""
        squares = np.zeros(len(self.repeats))
        for key, weight in before.only("weights").items():
            change = _by_replica(local(after.get(key, weight)) - local(weight), len(squares))
            squares += widened(change.abs()).square().sum(1).cpu().numpy()
        return np.sqrt(np.sum(gathered(squares), axis=0))

    def stalled(self, before: Sequence[State], after: Sequence[State], name: str) -> np.ndarray:
        """For each replica, why the phase moved no weight in any of these branches, or ""."""
        moved = np.zeros(len(self.repeats), dtype=bool)
        for start, end in zip(before, after, strict=True):
            moved = moved if moved.all() else moved | self.moved(start, end)
        cause = "" if moved.all() else _stall_cause(before[0], after[0], self.drawn[0][name])
        return np.where(moved, "", cause)


def _by_replica(values: torch.Tensor, replicas: int) -> torch.Tensor:
    return values.reshape(replicas, values.numel() // replicas)  # a rank's shard may be empty


def _stall_cause(before: State, after: State, phase: Phase) -> str:
    if after[SKIPPED] > before[SKIPPED]:
        return "the GradScaler skipped its steps after an overflow"
    waiting = [sum(state.only("gradients.pending").values()) for state in (before, after)]
    if waiting[1] == waiting[0] + len(phase):
        return "it ends before its accumulated gradients make an update"
    groups: dict[tuple[str, str], dict[str, Any]] = {}
    for key, value in before.only("schedule").items():
        if key.name.startswith("param_groups"):
            groups.setdefault((key.owner, key.name), {})[key.slot] = value
    fields = zip(groups.values(), changes(list(groups.values()), steps(phase)[0]), strict=True)
    rate = max(
        (float({**group_fields, **changed}.get("lr") or 0) for group_fields, changed in fields),
        default=0,
    )
    if rate < 1e-12:
        return f"the learning rate is {rate:.2g}, as after a spent schedule"
    dtypes = " or ".join(sorted({str(w.dtype) for w in before.only("weights").values()}))
    return f"its gradients are zero, or updates at lr {rate:.2g} are lost to rounding in {dtypes}"


class Measurement(ABC):
    name: ClassVar[str]
    batchable = True
    histories: Histories
    accumulate = 1  # batches in one update of the Learner in hand

    @abstractmethod
    def rows(self, run: Branches) -> list[Row]:
        """The table's rows for these repeats."""

    @abstractmethod
    def cost(self, drawn: Drawn, trained: State) -> Cost: ...

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Every option that changes the table."""

    def phases(self, given: Any) -> Drawn:
        """Name and check what `histories` returned."""
        if not (isinstance(given, tuple | list) and len(given) == 3):
            raise InputError("histories(rng) must return three lists of batches: a, a_prime, b.")
        names = {"a": "History A", "a_prime": "History A′", "b": "Phase B"}
        return {name: as_phase(g, names[name]) for name, g in zip(names, given, strict=True)}

    def count_in_updates(self, accumulate: int) -> None:
        self.accumulate = accumulate

    def per_step(self, batches: int) -> int:
        """How many of a phase's batches count as one step: an update's, if it makes any."""
        return self.accumulate if batches >= self.accumulate else 1

    def placebo_path(self, drawn: Drawn) -> list[str]:
        """The phases that the placebo trains on twice."""
        return ["a", "b"]

    def prepare(self, loop: LoopEngine) -> list[str]:
        """Check the learner before any training, and return cautions."""
        return []

    def draw(self, seed: int, repeat: int) -> Drawn:
        # Transforms and loaders draw from the global generators, so those are keyed as well.
        reseed(global_generators().values(), seed_for(seed, repeat, "histories"))
        histories: Any = self.histories
        if self.accumulate > 1 and hasattr(histories, "accumulated"):
            histories = histories.accumulated(self.accumulate)
        try:
            return self.phases(histories(np.random.default_rng([seed, repeat])))
        except StopIteration:
            raise InputError(
                "histories(rng) read from a one-shot iterator that ran dry; it is called for "
                "every repeat, so choose batches from a list or a Dataset with rng."
            ) from None

    def table(self, run: Branches) -> pd.DataFrame:
        rows, count = self.rows(run), len(run.repeats)
        shapes = [(count, max(map(_width, row.values()))) for row in rows]
        columns = {
            name: np.hstack(
                [_spread(r[name], s) for r, s in zip(rows, shapes, strict=True)]
            ).ravel()
            for name in rows[0]
        }
        repeats = np.repeat(run.repeats, sum(width for _, width in shapes))
        return pd.DataFrame({"seed": run.seed, "repeat": repeats, **columns})


def _width(value: Any) -> int:
    return value.shape[1] if getattr(value, "ndim", 0) == 2 else 1


def _spread(value: Any, shape: tuple[int, int]) -> np.ndarray:
    array = np.asarray(value)
    return np.broadcast_to(array[:, None] if array.ndim == 1 else array, shape)
