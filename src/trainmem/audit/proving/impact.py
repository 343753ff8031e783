"""Does a culprit matter? Leave it alone unrepaired, and compare the training loss pair by pair."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trainmem.audit.judging.rows import change_of_rows
from trainmem.audit.outcome import Culprit
from trainmem.audit.proving.case import Case
from trainmem.audit.proving.proof import Proof
from trainmem.audit.proving.search import names_of
from trainmem.launch.runs import Run
from trainmem.state.carriers import TABLE
from trainmem.stats.effect import EFFECTS, LEAST_MARGIN, Effect
from trainmem.stats.excess import Excess

_REDRAWS = 3  # resumes that differ only in their random draws
_TIMES_CHANCE = 2  # the margin, over the largest excess that those few runs showed
_WIDEST_MARGIN = 0.25  # of the loss; beyond it nothing can be called harmless
_WINDOWS = 10  # into which the run is cut, if each then has a fitting number of updates
_SHORTEST_WINDOW = 5  # for its spread to mean anything
_LONGEST_WINDOW = 50  # so that a brief harm is not averaged away
_LEAST_UPDATES = 2 * _SHORTEST_WINDOW
_POINTS = 400  # of the curve that the result keeps


def priced(case: Case, proof: Proof) -> list[Culprit]:
    """The culprits with their effects, the harmful ones first."""
    aligned = case.aligned
    everything = [*names_of(proof.repairs.values()), *case.always]
    orders = [
        aligned.resume(
            f"resuming with only {path} lost, for its loss",
            aligned.repair_plan(name for name in everything if name not in unit),
        )
        for path, unit in proof.repairs.items()
    ]
    alone = dict(zip(proof.repairs, aligned.launcher.run_all(orders), strict=True))
    chance = _chance_runs(case, everything)
    culprits = [
        _with_effect(culprit, aligned.reference, alone[culprit.path], chance)
        if culprit.path in alone
        else culprit
        for culprit in proof.culprits
    ]
    return sorted(culprits, key=lambda culprit: EFFECTS.index(culprit.effect or "unclear"))


def _chance_runs(case: Case, everything: list[str]) -> list[Run]:
    """Complete resumes on the reference's rows, with other random draws."""
    aligned = case.aligned

    def redrawn(seeds: range, *, same_batches: bool) -> list[Run]:
        purpose = "resuming with all put back and other random draws, for the margin"
        plan = replace(aligned.repair_plan(everything), same_batches=same_batches)
        orders = [aligned.resume(purpose, replace(plan, redraw=1000 * seed)) for seed in seeds]
        runs = aligned.launcher.run_all(orders)
        return [run for run in runs if not run.failed and _same_rows(aligned.reference, run)]

    if first := redrawn(range(1), same_batches=False):
        return first + redrawn(range(1, _REDRAWS), same_batches=False)
    return redrawn(range(_REDRAWS), same_batches=True)  # the generators choose the batches too


def _same_rows(reference: Run, run: Run) -> bool:
    change = change_of_rows(reference, run)
    return change is None or change.rows in ("same", "prepared differently")


def _losses(run: Run) -> np.ndarray:
    return np.array([math.nan if update.loss is None else update.loss for update in run.updates])


def _with_effect(culprit: Culprit, reference: Run, run: Run, chance: list[Run]) -> Culprit:
    if culprit.carrier in ("data", "rng") and not _same_rows(reference, run):
        change = change_of_rows(reference, run)
        figures = {name: getattr(change, name) for name in ("batches", "repeated", "skipped")}
        return replace(culprit, effect="repeats data", impact=figures)
    effect, impact = effect_on_loss(reference, run, chance)
    carrier = TABLE[culprit.carrier]
    if effect == "harmless" and carrier.in_model and not carrier.feeds_step:
        effect = "unclear"
        impact["reason"] = "But it is evaluation that reads this state, so check your own metric."
    return replace(culprit, effect=effect, impact=impact)


def effect_on_loss(reference: Run, run: Run, chance: list[Run]) -> tuple[Effect, dict[str, Any]]:
    count = min(len(other.updates) for other in (reference, run, *chance))
    known = np.flatnonzero(np.isfinite(_losses(reference)[:count]))
    right = _losses(reference)[known]
    excess = _losses(run)[known] - right
    if run.failed or not np.isfinite(excess).all():
        reason = "With this alone lost, the run fails or its loss is not finite."
        return "harmful", {"reason": reason}
    if len(known) < _LEAST_UPDATES:
        reason = f"It takes the loss of {_LEAST_UPDATES} updates to tell; raise --steps."
        return "unclear", {"reason": reason}
    window = int(np.clip(len(known) // _WINDOWS, _SHORTEST_WINDOW, _LONGEST_WINDOW))
    scale = float(np.abs(right).mean())
    by_chance = [np.abs(_smoothed(_losses(other)[known] - right, window)).max() for other in chance]
    margin = max(LEAST_MARGIN * scale, _TIMES_CHANCE * float(np.nanmax([0.0, *by_chance])))
    complete = [_losses(other)[known] for other in (reference, *chance)]
    effect = _in_windows([_losses(run)[known] - losses for losses in complete], window).effect(
        margin
    )
    if effect == "harmless" and margin > _WIDEST_MARGIN * scale:
        effect = "unclear"
    updates = [reference.updates[index].step for index in known[window - 1 :]]
    impact = _figures(updates, _smoothed(excess, window)) | {"margin": margin, "window": window}
    if effect == "unclear":
        impact["reason"] = "The loss scatters too much to tell; compare more updates with --steps."
    return effect, impact


def _smoothed(values: np.ndarray, window: int) -> np.ndarray:
    return sliding_window_view(values, window).mean(axis=1)


def _in_windows(excesses: list[np.ndarray], window: int) -> Excess:
    """From the excess over each complete run. Each window is a step.

    The spread between those runs gives its error. With only one, that of its updates has to do.
    """
    count = len(excesses[0])
    starts = [*range(0, count - window, window), count - window]
    tables = sliding_window_view(np.array(excesses), window, axis=1)[:, starts]
    units = tables.mean(axis=2) if len(excesses) > 1 else tables[0].T
    return Excess(units, parts=np.empty((0, len(starts))))


def _figures(updates: list[int], curve: np.ndarray) -> dict[str, Any]:
    every = math.ceil(len(curve) / _POINTS)
    return {
        "peak": float(curve.max()),
        "peak_at": updates[curve.argmax()],
        "final": float(curve[-1]),
        "update": updates[::every],
        "excess": curve[::every].tolist(),
    }
