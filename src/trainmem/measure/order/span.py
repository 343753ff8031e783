"""`trainmem measure order-cost`: what the order of a script's whole run remembers and costs."""

import json
import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trainmem.files import to_json
from trainmem.learner.borrowing import borrowed
from trainmem.learner.engine import ScoringPlan
from trainmem.learner.loop import LoopEngine
from trainmem.learner.phase import Draw, window
from trainmem.learner.scoring import ByBatch, Scorer
from trainmem.measure.order.noise import examine_stream, mixed_regimes
from trainmem.measure.order.prices import (
    HELD_OUT,
    LOSSES,
    REGIME_MIMIC,
    RESHUFFLED,
    SCRIPT,
    Prices,
    buffer_name,
    next_order,
)
from trainmem.measure.order.recorded import RecordedRows
from trainmem.measure.order.span_result import SpanResult
from trainmem.measure.order.stream import StreamFacts, regime_name
from trainmem.measure.paired import scorer_for
from trainmem.measure.runner.description import (
    describe,
    joint_fingerprint,
    model_fingerprint,
    versions,
)
from trainmem.measure.runner.journal import Journal, opened_together
from trainmem.measure.runner.seeds import FinishedBlock
from trainmem.measure.tapes.replaying.learner import ReplayLearner
from trainmem.measure.tapes.replaying.replay import RecordedUpdate, TapeReplay
from trainmem.state.optimizers import step_count
from trainmem.state.ranks import gathered, in_lockstep
from trainmem.state.rng import global_state_preserved, seed_for
from trainmem.state.values import byte_count
from trainmem.stats.orders import buffer_order, markov_order
from trainmem.stats.regimes import MOST_STRETCHES, Stretch, regime_of_steps

_MOST_READINGS = 16  # of the probe, along the script's order and each reshuffle
_REGIME_READINGS, _MOST_FOLLOWED, _MOST_BATCHES = 32, 8, 8  # for what is forgotten
_FINGERPRINTED = 64  # updates, by which a folder tells that the data has changed
_LEAST_RESHUFFLES = 3  # however long they take


def order_of_span(
    learner: ReplayLearner,
    span: Sequence[RecordedUpdate],
    probe: Sequence[RecordedUpdate],
    *,
    margin: float | None = None,
    repeats: int | None = None,
    budget: float = float("inf"),
    out: str | Path | None = None,
) -> SpanResult:
    """`repeats` fixes the number of reshuffles, and then the `budget` in seconds is ignored."""
    deadline = time.monotonic() + budget
    with global_state_preserved(), in_lockstep(), borrowed(learner, probe, None, span[:1]) as loop:
        sample = span[:: -(-len(span) // _FINGERPRINTED)]
        identity = {
            "measurement": SpanResult.measurement,
            "span": len(span),
            "window": learner.capture and learner.capture.get("window"),
            "learner": describe(loop),
            "model": model_fingerprint(loop),
            "data": joint_fingerprint([update["data"] for update in sample]),
            "probe": joint_fingerprint([batch["data"] for batch in probe]),
            "torch": versions()["torch"],
        }
        with opened_together(out, identity) as journal:
            passes = _Passes(loop, learner.replay, span, journal)
            is_finished = passes.train(margin, repeats, deadline)
            manifest = {
                "measurement": SpanResult.measurement,
                "stream": vars(passes.stream),
                "analysis": {"margin": margin, "is_finished": is_finished},
                "models": [{"seed": 0, "fingerprint": identity["model"]}],
                **{name: identity[name] for name in ("learner", "data", "probe")},
                "capture": learner.capture,
                "versions": versions(),
            }
            result = SpanResult(passes.frame, json.loads(to_json(manifest)))
            if out is not None and journal.writes:
                result.write(Path(out))
    return result


def _begins_early(loop: LoopEngine, first: int, length: int) -> bool:
    """Is what came before the span too short to be a regime? A resume may hide how long it was."""
    loop.load(loop.base)
    learner = loop.learner
    counts = [step_count(optimizer) or 0 for optimizer in learner.optimizers]
    counts += [getattr(scheduler, "last_epoch", 0) for scheduler in learner.schedulers]
    earlier = max(first - 1, *counts)
    if not earlier and loop.base.only("optimizer.momentum_buffer"):
        return False
    return earlier <= max(1, length // MOST_STRETCHES)


class _Passes:
    """Trains on one order after another. The journal keeps each pass."""

    def __init__(
        self, loop: LoopEngine, replay: TapeReplay, span: Sequence[RecordedUpdate], journal: Journal
    ) -> None:
        self._replay = replay
        self._loop, self._journal, self._length = loop, journal, len(span)
        self._scorer = scorer_for(loop)
        self._rows = rows = RecordedRows(loop, span)
        if "noise" not in journal.notes:
            journal.note("noise", examine_stream(loop, rows))
        noise = journal.notes["noise"]
        self._stretches = [Stretch(*stretch) for stretch in noise["stretches"]]
        self.stream = self._facts(span, noise)
        self._followed = self._regime_scorers()
        # A forward pass costs a third of an update, so these add a third to a pass at most.
        sizes = [byte_count([b["data"] for b in batches]) for batches in (span, loop.probe_batches)]
        affordable = gathered(sizes[0] // max(1, sizes[1]))[0]
        self._readings = self._evenly(min(_MOST_READINGS, max(1, affordable)))

    def _facts(self, span: Sequence[RecordedUpdate], noise: dict[str, Any]) -> StreamFacts:
        rows, first = self._rows, span[0].tape.update
        edges = [0, *(rows.places[stretch.start] for stretch in self._stretches[1:]), len(span)]
        regimes = [
            {"name": regime_name(stretch.regime), "first": first + start, "last": first + stop - 1}
            for stretch, start, stop in zip(self._stretches, edges, edges[1:], strict=False)
        ]
        batch = int(np.median(rows.sizes))
        groups = [optimizer.param_groups[0] for optimizer in self._loop.learner.optimizers]
        momentum = max(float((g.get("betas") or [g.get("momentum")])[0] or 0) for g in groups)
        return StreamFacts(
            regimes=regimes,
            correlated=noise["correlated"],
            clumped=noise["clumped"],
            batch=batch,
            rows=rows.count + batch * (len(span) - len(rows.updates)),
            movable=rows.movable,
            is_ragged=rows.is_ragged,
            begins_early=all(gathered(_begins_early(self._loop, first, len(span)))),
            horizon=1 / (1 - momentum) if momentum < 1 else 1.0,
        )

    def _regime_scorers(self) -> dict[str, Scorer]:
        regimes = mixed_regimes(self._rows, self._stretches, np.random.default_rng(2))
        if len(regimes) == 1:
            return {}
        numbers = np.unique(np.linspace(0, len(regimes) - 1, _MOST_FOLLOWED).round().astype(int))
        size = min(_MOST_BATCHES, max(2, self._length // (_REGIME_READINGS * len(numbers))))
        learner, samples = self._loop.learner, {n: regimes[n][:size] for n in numbers.tolist()}
        return {
            regime_name(number): ByBatch(learner, learner.loss, batches, [1] * len(batches))
            for number, batches in samples.items()
        }

    def _evenly(self, count: int) -> set[int]:
        return {-(-self._length * number // count) for number in range(1, count + 1)}

    @property
    def frame(self) -> pd.DataFrame:
        return pd.concat([part.frame for part in self._journal.parts()], ignore_index=True)

    def train(self, margin: float | None, repeats: int | None, deadline: float) -> bool:
        """Returns whether all passes were made that the answer needs."""
        for opening in (SCRIPT, RESHUFFLED)[len(self._journal.parts()) :]:
            self._pass(opening, 0)
        sizes = self.stream.buffer_sizes
        while True:
            prices = Prices(self.frame, self.stream.is_independent, margin)
            order = next_order(prices, sizes, self.stream.mimics, repeats)
            if order is None:
                return True
            is_late = gathered(time.monotonic() > deadline)[0]
            if is_late and not repeats and prices.runs(RESHUFFLED) >= _LEAST_RESHUFFLES:
                return False
            self._pass(order, prices.runs(order))

    def _batches(self, order: str, rng: np.random.Generator) -> Sequence[Any]:
        rows = self._rows
        if order == SCRIPT:
            return rows.updates
        if order == RESHUFFLED:
            return rows.dealt(rng.permutation(rows.count))
        if order == REGIME_MIMIC:
            regimes = regime_of_steps(self._stretches)
            mixed = mixed_regimes(rows, self._stretches, rng)
            return [mixed[number].pop() for number in regimes[markov_order(regimes, rng)]]
        size = next(size for size in self.stream.buffer_sizes if buffer_name(size) == order)
        # The script's buffer would also hold the rows that are held out here.
        size = max(1, size * rows.count // self.stream.rows)
        return rows.dealt(buffer_order(rows.count, size, rng))

    def _scorers(self, order: str, repeat: int) -> dict[int, dict[str, Scorer]]:
        """What is read after each number of updates."""
        readings = self._readings if order in (SCRIPT, RESHUFFLED) else {self._length}
        scorers = {step: {HELD_OUT: self._scorer} for step in readings}
        if order == RESHUFFLED and not repeat:
            scorers[self._length] |= self._followed
        if order == SCRIPT and self._followed:
            ends = {regime["last"] - self.stream.first + 1 for regime in self.stream.regimes}
            for step in {0, *ends, *self._evenly(_REGIME_READINGS)}:
                scorers[step] = scorers.get(step, {}) | self._followed
        return dict(sorted(scorers.items()))

    def _pass(self, order: str, repeat: int) -> None:
        rng = np.random.default_rng(seed_for(order, repeat))
        phase, draw = self._rows.phase(self._batches(order, rng)), Draw(0, [repeat], order)
        state, done, rows = self._loop.base, 0, []
        for step, scorers in self._scorers(order, repeat).items():
            plan = ScoringPlan(list(scorers.values()), [step - done], end=True)
            with self._replay.drawing_as_the_script() if order == SCRIPT else nullcontext():
                table, end = self._loop.track(state, [window(phase, done, step)], draw, plan)
            assert end is not None
            state, done = end, step
            read = zip(scorers, table[0, 0], strict=True)
            rows += [(order, repeat, step, name, *losses) for name, losses in read]
        frame = pd.DataFrame(rows, columns=["order", "repeat", "step", "rows", *LOSSES])
        number = len(self._journal.parts())
        self._journal.add(FinishedBlock(0, number, number + 1, frame, {"controls": {}}, None))
