"""What does the order of the data cost? The user's stream, beside the same rows reshuffled."""

import copy
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainmem.errors import InputError, check_phase_length
from trainmem.learner.engine import has_losses
from trainmem.learner.learner import OnBatch
from trainmem.learner.loop import LoopEngine
from trainmem.learner.phase import Draw, Phase, as_phase, steps
from trainmem.measure.order.dealing import Collate, Collated, Dealer, dealer_for
from trainmem.measure.order.noise import gradient_sketch
from trainmem.measure.order.result import MIMIC, OrderResult
from trainmem.measure.paired import PLACEBO, POINTS, Paired
from trainmem.measure.results.result import checked_margin
from trainmem.measure.runner.driver import Seeds, Source, measure
from trainmem.measure.runner.measurement import Branches, Cost, Drawn, Histories, Row
from trainmem.state.ranks import is_in_lockstep
from trainmem.state.rng import seed_for
from trainmem.state.snapshot import State
from trainmem.stats.orders import correlation_time, markov_order

Stream = Iterable[Any] | Callable[[np.random.Generator], Iterable[Any]]
TIMED_REPEATS, TIMED_BATCHES = 2, 2000  # on which the gradients' correlation is measured
_PLACES = 32
_PREFIX = "order "  # of the phases' names, so that none is the placebo's


def order_cost(
    source: Source,
    stream: Stream | Mapping[Any, Stream],
    probe: Any,
    *,
    steps: int | None = None,
    mimic: bool = True,
    collate: Collate | None = None,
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
        collate: Makes a batch of a list of rows, as a padding collator does. The stream may then
            give such lists.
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
    if not named or any(isinstance(value, Tensor) for value in named.values()):
        raise InputError("stream must be a loader, a list of batches, or a dict of those by name.")
    if all(isinstance(name, Real) for name in named):
        named = dict(sorted(named.items()))
    if steps is not None:
        check_phase_length("steps", steps)

    def streams(rng: np.random.Generator) -> dict[str, Any]:
        given = {str(n): s(copy.deepcopy(rng)) if callable(s) else s for n, s in named.items()}
        return {
            name: islice(batches, steps) if steps else batches for name, batches in given.items()
        }

    return measure(
        OrderResult,
        OrderCost(streams, mimic, metric, points, collate),
        source,
        probe,
        analysis=checked_margin(margin),
        seeds=seeds,
        repeats=repeats,
        engine=engine,
        out=out,
    )


class OrderCost(Paired):
    name = "order_cost"

    def __init__(
        self,
        streams: Histories,
        mimic: bool,
        metric: OnBatch | None,
        points: int,
        collate: Collate | None = None,
    ) -> None:
        super().__init__(streams, metric, points)
        self.mimic = mimic
        self.collate = collate

    def settings(self) -> dict[str, Any]:
        return {"mimic": self.mimic, **super().settings()}

    def phases(self, given: Any) -> Drawn:
        drawn = {
            _PREFIX + name: as_phase(batches, f"The stream {name!r}")
            for name, batches in given.items()
        }
        if self.collate:
            drawn = {name: Collated.of(phase, self.collate) for name, phase in drawn.items()}
        return self.with_placebo(drawn)

    def cost(self, drawn: Drawn, trained: State) -> Cost:
        branches = 1 + (len(drawn) - 1) * (1 + self.mimic)
        return Cost(branches * max(self.lengths), branches * len(self.steps), states=3)

    def rows(self, run: Branches) -> list[Row]:
        table: list[Row] = []
        references: dict[tuple[int, ...], tuple[np.ndarray, np.ndarray]] = {}
        for key in filter(lambda key: key != PLACEBO, run.drawn[0]):
            name, phases = key.removeprefix(_PREFIX), [drawn[key] for drawn in run.drawn]
            rows = [dealer_for(name, phase) for phase in phases]
            rngs = [np.random.default_rng(seed_for(run.seed, r, "order")) for r in run.repeats]
            # Candidates with the same rows get the same reshuffle, which is then trained once.
            orders, contents = zip(*(of_stream.canonical() for of_stream in rows), strict=True)
            shuffles = list(map(np.random.Generator.permutation, rngs, orders))
            if contents not in references:
                shuffled = [
                    of_stream.dealt(order) for of_stream, order in zip(rows, shuffles, strict=True)
                ]
                references[contents] = self.reference(run, shuffled, key)
            reference, stalled = references[contents]
            branches = {name: phases}
            places = np.array([_places(order) for order in orders])
            if self.mimic and all(of_stream.labels is not None for of_stream in rows):
                branches[name + MIMIC] = list(map(_mimicked, rows, rngs))
            for branch, branch_phase in branches.items():
                row = self.row(self.losses(run, run.start, branch_phase), reference)
                times = [
                    _correlated(run, r, p) for r, p in zip(run.repeats, branch_phase, strict=True)
                ]
                about: dict[str, Any] = {
                    "correlated": np.array(times),
                    "stalled": stalled,
                    "note": rows[0].note,
                }
                about["places"] = places if branch == name else ""
                table.append({"order": branch, "mimic": branch != name, **row, **about})
        return table


def _places(canonical: np.ndarray) -> str:
    """Where some rows come in the stream, in thousandths, to tell how repeats differ in order."""
    some = canonical[np.linspace(0, len(canonical) - 1, _PLACES).astype(int)]
    return " ".join(map(str, 1000 * some // len(canonical)))


def _mimicked(rows: Dealer, rng: np.random.Generator) -> Phase:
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
        sketches.append(gradient_sketch(gradients))
    return correlation_time(np.array(sketches))
