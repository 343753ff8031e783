"""The verbs that measurements are written in, and the reading of the probe behind them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainmem.learner.batches import IGNORED_LABEL
from trainmem.learner.learner import Learner
from trainmem.learner.phase import Draw, Phase
from trainmem.learner.probe import Chunk, cross_entropies, row_slices
from trainmem.learner.scoring import Scorer
from trainmem.state.carriers import Key
from trainmem.state.distances import METRICS, as_response, float64_device, widened
from trainmem.state.sketches import count_sketch
from trainmem.state.snapshot import State

Pair = tuple[State, State]
Figures = dict[str, np.ndarray]  # by metric; the first axis of each array is the replica

# Counted along a branch, but no carrier: no edit moves it.
SKIPPED = Key("tally", "skipped")
GROUP_VALUES = 2**23  # outputs of one state that are held at once, unless one batch has more
HELD_VALUES = 2**27  # and of all states together, unless two have more


class Reading(NamedTuple):
    """One state's outputs on some chunks of the probe."""

    rows: Tensor  # (replicas, rows, classes)
    loss: Tensor | None  # summed over rows, where it took a forward pass of its own


class ScoringPlan(NamedTuple):
    scorers: Sequence[Scorer]
    readings: Sequence[int]  # after how many steps, in rising order; 0 is before the first
    end: bool = False
    may_fuse: bool = False  # use a fused optimizer, which rounds otherwise than a stored run did


class Engine(ABC):
    """Branches one Learner's training. A state stands for `replicas` repeats at once."""

    learner: Learner
    loop: Any  # the loop engine: this one, or the one beneath it
    probe: list[Chunk]
    metrics: Sequence[str]
    outputs: str  # logits, probabilities or values

    @abstractmethod
    def start(self, replicas: int) -> State:
        """The state that was handed over."""

    @abstractmethod
    def advance(self, states: Sequence[State], phases: Sequence[Phase], draw: Draw) -> list[State]:
        """Train each state on the same phase. `phases` has one phase for each replica."""

    @abstractmethod
    def reset(self, state: State, carriers: str | Iterable[str]) -> State:
        """Make optimizer state fresh; put other carriers back as they were handed over."""

    @abstractmethod
    def mix(self, state: State, taken: Mapping[Key, np.ndarray], source: State) -> State:
        """`state`, with each key taken from `source` in the replicas that its mask marks."""

    @abstractmethod
    def read(self, state: State, chunks: Sequence[Chunk], losses: bool) -> Reading: ...

    @abstractmethod
    def stacked(self, states: Sequence[State]) -> State:
        """One state, from a state of the loop engine for each replica."""

    @abstractmethod
    def track(
        self, state: State, phases: Sequence[Phase], draw: Draw, watch: ScoringPlan
    ) -> tuple[np.ndarray, State | None]:
        """Train, and score along the way: (replica, reading, scorer, whole and parts).

        A branch that diverges scores NaN. The state at the end is given if `watch` asks for it.
        """

    def for_evaluation(self, state: State) -> State:
        """With the weights that predictions use, so that a schedule-free iterate is hidden."""
        return state

    def compare(
        self, pairs: Sequence[Pair], *, losses: bool = False, by_row: bool = False
    ) -> list[Figures]:
        """Mean distances on the probe, or each row's. `losses` adds "loss" and "loss_prime"."""
        losses = losses and has_losses(self.probe)
        distinct = list({(id(x), id(y)): (x, y) for x, y in pairs}.values())
        pieces: dict[tuple[int, int], list[dict[str, Tensor]]] = {}
        for chunks in groups(self.probe):
            labels = _labels(self.probe, chunks) if losses else None
            for some in _passes(distinct, sum(chunk.values for chunk in chunks)):
                states = {id(state): state for pair in some for state in pair}
                readings = {
                    key: self.read(state, chunks, losses and labels is None)
                    for key, state in states.items()
                }
                keys = [(id(x), id(y)) for x, y in some]
                for key, sums in zip(
                    keys, self.reduce(readings, keys, labels, by_row), strict=True
                ):
                    pieces.setdefault(key, []).append(sums)
                del readings
        return [self._means(pieces[id(x), id(y)], by_row) for x, y in pairs]

    def reduce(
        self,
        readings: dict[int, Reading],
        pairs: Sequence[tuple[int, int]],
        labels: Tensor | None = None,
        by_row: bool = False,
    ) -> list[dict[str, Tensor]]:
        """Sums over rows for each pair of readings, a cache-sized slice at a time."""
        like, kind = next(iter(readings.values())).rows, self.outputs
        shape = like.shape[:2] if by_row else like.shape[:1]
        device = float64_device(like.device)

        def zeros(size: Sequence[int]) -> Tensor:
            return torch.zeros(size, dtype=torch.float64, device=device)

        sums = [{metric: zeros(shape) for metric in self.metrics} for _ in pairs]
        loss = {key: r.loss if labels is None else zeros(shape[:1]) for key, r in readings.items()}
        for part in row_slices(like):
            raw = {key: reading.rows[part] for key, reading in readings.items()}
            responses = {key: as_response(rows, kind) for key, rows in raw.items()}
            for key, total in loss.items():
                if labels is not None and total is not None:
                    total[part[0]] += cross_entropies(
                        raw[key], kind, labels[part[1]], responses[key]
                    )
            for (x, y), totals in zip(pairs, sums, strict=True):
                for metric, total in totals.items():
                    p, q = (widened(raw[k]) if metric == "rms" else responses[k] for k in (x, y))
                    distances = METRICS[metric](p, q)
                    summed = distances if by_row else distances.sum(1)
                    total[part if by_row else part[0]] += summed.to(device)
        for (x, y), totals in zip(pairs, sums, strict=True):
            named = (("loss", loss[x]), ("loss_prime", loss[y]))
            totals.update((name, total) for name, total in named if total is not None)
        return sums

    def _means(self, pieces: Sequence[dict[str, Tensor]], by_row: bool) -> Figures:
        rows = sum(len(chunk.examples) for chunk in self.probe)
        figures = {}
        for name in pieces[0]:
            arrays = [piece[name].cpu().numpy() for piece in pieces]
            if name not in self.metrics:
                values = sum(arrays) / _loss_rows(self.probe)
            else:
                values = np.concatenate(arrays, axis=1) if by_row else sum(arrays) / rows
            figures[name] = np.where(np.isfinite(values), values, np.nan)
        return figures

    def respond(self, state: State, limit: int) -> np.ndarray:
        """All of the probe's probabilities as one vector, scaled so that its norm is their RMS.

        More than `limit` values are folded into `limit`, which keeps distances nearly.
        """
        classes = self.probe[0].shape[-1]
        width = 2 if classes == 1 and self.outputs != "values" else classes
        count = width * sum(len(chunk.examples) for chunk in self.probe)
        pieces = self._responses(state)
        whole = torch.cat(list(pieces), dim=1) if count <= limit else count_sketch(pieces, limit)
        return whole.numpy() / np.sqrt(count)

    def _responses(self, state: State) -> Iterator[Tensor]:
        for chunks in groups(self.probe):
            rows = self.read(state, chunks, False).rows
            for _, across in row_slices(rows[:1]):
                yield as_response(rows[:, across], self.outputs).flatten(1).cpu().double()


def has_losses(probe: Sequence[Chunk]) -> bool:
    return all(chunk.loss is not None for chunk in probe)


def groups(probe: Sequence[Chunk]) -> Iterator[list[Chunk]]:
    """Runs of chunks to read for one restore, so that memory does not grow with the probe."""
    group: list[Chunk] = []
    values = 0
    for chunk in probe:
        if group and values + chunk.values > GROUP_VALUES:
            yield group
            group, values = [], 0
        group.append(chunk)
        values += chunk.values
    yield group


def _passes(pairs: Sequence[Pair], values: int) -> Iterator[list[Pair]]:
    room = max(2, HELD_VALUES // max(1, values))
    some: list[Pair] = []
    for pair in pairs:
        if len({id(state) for states in (*some, pair) for state in states}) > room:
            yield some
            some = []
        some.append(pair)
    yield some


def _labels(probe: Sequence[Chunk], chunks: Sequence[Chunk]) -> Tensor | None:
    if any(chunk.labels is None for chunk in probe):
        return None
    return torch.cat([chunk.labels for chunk in chunks if chunk.labels is not None])


def _loss_rows(probe: Sequence[Chunk]) -> int:
    labels = _labels(probe, probe)
    if labels is None:
        return sum(len(chunk.examples) for chunk in probe)
    return int((labels != IGNORED_LABEL).sum())
