"""What does the order of the data cost? The user's stream, beside the same rows reshuffled."""

import copy
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainmem.engines.batches import labels_of
from trainmem.engines.engine import has_losses
from trainmem.engines.learner import OnBatch
from trainmem.engines.loop import LoopEngine
from trainmem.engines.phase import Draw, Phase, as_phase, steps
from trainmem.errors import InputError, check_phase_length
from trainmem.measure.paired import PLACEBO, POINTS, Paired
from trainmem.results.order import MIMIC, WHOLE_UPDATES, OrderResult
from trainmem.results.result import checked_margin
from trainmem.runner.driver import Seeds, Source, measure
from trainmem.runner.measurement import Branches, Cost, Drawn, Histories, Row
from trainmem.state.ranks import is_in_lockstep
from trainmem.state.rng import seed_for
from trainmem.state.sketches import sketch
from trainmem.state.snapshot import State
from trainmem.state.values import as_bytes, leaves, map_leaves
from trainmem.stats.orders import correlation_time, markov_order

Stream = Iterable[Any] | Callable[[np.random.Generator], Iterable[Any]]
TIMED_REPEATS, TIMED_BATCHES = 2, 2000  # on which the gradients' correlation is measured
SKETCH = 509  # values that a gradient is folded into; a prime, so that no layer's rows line up
_PREFIX = "order "  # of the phases' names, so that none is the placebo's


def order_cost(
    source: Source,
    stream: Stream | Mapping[Any, Stream],
    probe: Any,
    *,
    steps: int | None = None,
    mimic: bool = True,
    metric: OnBatch | None = None,
    margin: float | None = None,
    points: int = POINTS,
    seeds: Seeds = None,
    repeats: int = 32,
    engine: str = "auto",
    out: str | Path | None = None,
) -> OrderResult:
    """Train on a stream and on the same rows reshuffled, and compare their held-out losses.

    The verdicts are those of `impact`: `harmful`, `harmless` or `unclear`.

    Args:
        source: A `Learner`, or a function `build(seed)` that returns one.
        stream: The batches in your order: a loader, which is iterated anew for each repeat, or a
            function `stream(rng)` that returns one. Or a dict of such candidates, cheapest first;
            names that are numbers, such as buffer sizes, are sorted.
        probe: Labelled, held-out batches, or a `Dataset`.
        steps: Take only this many batches of the stream.
        mimic: Where rows have class labels, also train on a random order with the stream's
            transitions from label to label. It shows whether those alone explain the cost.
        metric: `metric(model, batch)`, a number to judge by in place of the loss. Lower is better.
        margin: The excess that matters. By default the spread of the loss between reshuffles,
            and at least 1% of that loss.
        points: The most steps after which the probe is read.
        seeds: A count or a list; 5 by default, and 1 for one `Learner`.
        repeats: Passes over each stream, for each seed.
        engine: "auto", "loop" or "batched".
        out: A run folder. Finished work is kept there, and the same call continues it.

    Returns:
        A result whose `recommendation` is the cheapest harmless candidate, or None. `verdicts` has
        each one's effect, its peak and final excess, and for how many batches its gradients stay
        `correlated`; `summary` has the excess after each step.

    Example:
        >>> import torch, trainmem as tm
        >>> y = torch.arange(200) // 100  # sorted by class
        >>> x = torch.randn(200, 4) + y[:, None]
        >>> rows = torch.utils.data.TensorDataset(x[::2], y[::2])
        >>> model = torch.nn.Linear(4, 2)
        >>> learner = tm.Learner(model, torch.optim.SGD(model.parameters(), lr=0.5))
        >>> loader = torch.utils.data.DataLoader(rows, batch_size=10)
        >>> result = tm.order_cost(learner, loader, [(x[1::2], y[1::2])], repeats=2, mimic=False)
        >>> bool(result.verdicts["correlated"][0] > 2)
        True
    """
    named = dict(stream) if isinstance(stream, Mapping) else {"stream": stream}
    if not named or any(isinstance(each, Tensor) for each in named.values()):
        raise InputError("stream must be a loader, a list of batches, or a dict of those by name.")
    if all(isinstance(name, Real) for name in named):
        named = dict(sorted(named.items()))
    if steps is not None:
        check_phase_length("steps", steps)

    def streams(rng: np.random.Generator) -> dict[str, Any]:
        given = {str(n): s(copy.deepcopy(rng)) if callable(s) else s for n, s in named.items()}
        return {name: islice(own, steps) if steps else own for name, own in given.items()}

    return measure(
        OrderResult,
        OrderCost(streams, mimic, metric, points),
        source,
        probe,
        analysis=checked_margin(margin),
        seeds=seeds,
        repeats=repeats,
        engine=engine,
        out=out,
    )


class _Rows:
    """A stream's rows, which can be dealt into batches of the same sizes in another order."""

    def __init__(self, name: str, phase: Phase) -> None:
        self._phase, columns = phase, [list(leaves(batch)) for batch in phase]
        forms = {tuple(getattr(leaf, "shape", (0, None))[1:] for leaf in own) for own in columns}
        counts = [{len(x) if getattr(x, "ndim", 0) else 0 for x in own} for own in columns]
        whole = all(isinstance(leaf, Tensor) for own in columns for leaf in own)
        if not whole or len(forms) > 1 or any(len(own) != 1 or 0 in own for own in counts):
            raise InputError(
                f"The rows of {name!r} cannot be reshuffled; its batches must hold only tensors, "
                "with the rows on the first axis, and padded to one shape."
            )
        self._sizes = [own.pop() for own in counts]
        self._columns = [torch.cat(column) for column in zip(*columns, strict=True)]
        labels = labels_of(self._batch(self._columns))
        classes = labels is not None and labels[0].numel() == 1 and not labels.is_floating_point()
        self.labels = labels.reshape(-1).cpu().numpy() if classes and labels is not None else None

    def __len__(self) -> int:
        return sum(self._sizes)

    def _batch(self, parts: Sequence[Tensor]) -> Any:
        remaining = iter(parts)
        return map_leaves(lambda leaf: next(remaining), self._phase.batches[0])

    def dealt(self, order: np.ndarray) -> Phase:
        columns = [column[torch.from_numpy(order)].split(self._sizes) for column in self._columns]
        return Phase(map(self._batch, zip(*columns, strict=True)), **self._phase.overrides)

    def canonical(self) -> tuple[np.ndarray, int]:
        """An order that depends on the rows' content alone, and a hash of that content."""
        flat = [as_bytes(column).reshape(len(self), -1).cpu() for column in self._columns]
        keys = np.array([zlib.crc32(row) for row in torch.cat(flat, dim=1).numpy()])
        return np.argsort(keys, kind="stable"), hash((np.sort(keys).tobytes(), *self._sizes))


class _WholeUpdates:
    """Recorded updates whose rows cannot be moved, so that only their order can change."""

    labels = None

    def __init__(self, phase: Phase) -> None:
        self._phase = phase

    def dealt(self, order: np.ndarray) -> Phase:
        return Phase([self._phase.batches[index] for index in order], **self._phase.overrides)

    def canonical(self) -> tuple[np.ndarray, int]:
        numbers = [int(update["update"]) for update in self._phase]
        return np.argsort(numbers, kind="stable"), hash(tuple(sorted(numbers)))


def _rows_of(name: str, phase: Phase) -> _Rows | _WholeUpdates:
    if not hasattr(phase.batches[0], "as_rows"):
        return _Rows(name, phase)
    if not all(update.as_rows for update in phase):
        return _WholeUpdates(phase)
    return _Rows(name, Phase([update.as_rows(update) for update in phase], **phase.overrides))


class OrderCost(Paired):
    name = "order_cost"

    def __init__(
        self, streams: Histories, mimic: bool, metric: OnBatch | None, points: int
    ) -> None:
        super().__init__(streams, metric, points)
        self.mimic = mimic

    def settings(self) -> dict[str, Any]:
        return {"mimic": self.mimic, **super().settings()}

    def phases(self, given: Any) -> Drawn:
        drawn = {
            _PREFIX + name: as_phase(own, f"The stream {name!r}") for name, own in given.items()
        }
        return self.with_placebo(drawn)

    def cost(self, drawn: Drawn, trained: State) -> Cost:
        branches = 1 + (len(drawn) - 1) * (1 + self.mimic)
        return Cost(branches * max(self.lengths), branches * len(self.steps), states=3)

    def rows(self, run: Branches) -> list[Row]:
        table: list[Row] = []
        references: dict[tuple[int, ...], tuple[np.ndarray, np.ndarray]] = {}
        for key in filter(lambda key: key != PLACEBO, run.drawn[0]):
            name, phases = key.removeprefix(_PREFIX), [drawn[key] for drawn in run.drawn]
            rows = [_rows_of(name, phase) for phase in phases]
            rngs = [np.random.default_rng(seed_for(run.seed, r, "order")) for r in run.repeats]
            # Candidates with the same rows get the same reshuffle, which is then trained once.
            orders, contents = zip(*(own.canonical() for own in rows), strict=True)
            shuffles = list(map(np.random.Generator.permutation, rngs, orders))
            if contents not in references:
                shuffled = [each.dealt(order) for each, order in zip(rows, shuffles, strict=True)]
                references[contents] = self.reference(run, shuffled, key)
            reference, stalled = references[contents]
            branches = {name: phases}
            note = WHOLE_UPDATES if isinstance(rows[0], _WholeUpdates) else ""
            if self.mimic and all(own.labels is not None for own in rows):
                branches[name + MIMIC] = list(map(_mimicked, rows, rngs))
            for branch, own in branches.items():
                row = self.row(self.losses(run, run.start, own), reference)
                times = [_correlated(run, r, p) for r, p in zip(run.repeats, own, strict=True)]
                about = {"correlated": np.array(times), "stalled": stalled, "note": note}
                table.append({"order": branch, "mimic": branch != name, **row, **about})
        return table


def _mimicked(rows: _Rows | _WholeUpdates, rng: np.random.Generator) -> Phase:
    assert rows.labels is not None
    return rows.dealt(markov_order(rows.labels, rng))


def _correlated(run: Branches, repeat: int, phase: Phase) -> float:
    """Of the gradients at the starting weights, so that learning is not taken for correlation."""
    loop: LoopEngine = run.engine.loop
    learner, draw = loop.learner, Draw(run.seed, [repeat], "b")
    has_loss = learner.step is None or has_losses(loop.probe)
    if repeat >= TIMED_REPEATS or not has_loss or is_in_lockstep():
        return np.nan
    loop.load(loop.base)
    trained, sketches = [p for p in loop.stepper.trained if p.requires_grad], []
    for step in steps(phase)[:TIMED_BATCHES]:
        loss = learner.loss(learner.model, loop.seeded_batch(step, draw))
        gradients = torch.autograd.grad(loss, trained, materialize_grads=True)
        sketches.append(sketch(torch.cat([g.to_dense().flatten() for g in gradients]), SKETCH))
    return correlation_time(np.array(sketches))
