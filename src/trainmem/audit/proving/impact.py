"""Does a culprit matter? Leave it alone unrepaired, and compare the training loss pair by pair."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from trainmem.audit.judging.noise import WithinNoise
from trainmem.audit.outcome import Culprit
from trainmem.audit.proving.proof import Proof
from trainmem.audit.proving.search import names_of
from trainmem.audit.running.runs import Run
from trainmem.script.events import Update
from trainmem.stats.effect import EFFECTS, LEAST_MARGIN, effect_of

_REDRAWS = 3  # resumes that differ only in their random draws
_LEAST_UPDATES, _POINTS = 10, 400
_WIDEST_MARGIN = 0.25  # of the loss; beyond it nothing can be called harmless


def priced(proof: Proof, culprits: list[Culprit]) -> list[Culprit]:
    """The culprits with their effects, the harmful ones first."""
    aligned, everything = proof.aligned, [*names_of(proof.units.values()), *proof.always]
    reference, launcher = aligned.reference, aligned.launcher
    orders = [
        aligned.resume(
            f"resuming with only {path} lost, for its loss",
            repair=[name for name in everything if name not in unit],
        )
        for path, unit in proof.units.items()
    ]
    alone = dict(zip(proof.units, launcher.run_all(orders), strict=True))
    purpose = "resuming with all put back and other random draws, for the margin"
    orders = [aligned.resume(purpose, repair=everything, redraw=1000 * n) for n in range(_REDRAWS)]
    # Where the generators choose the batches, those runs have no pairs.
    chance = [run for run in launcher.run_all(orders) if _same_rows(reference, run)]
    if not chance and isinstance(proof.judge, WithinNoise):
        order = aligned.resume("resuming with all put back, for the margin", repair=everything)
        chance = launcher.run_all([order, order])
    found = [
        _with_effect(each, reference, alone[each.path], chance) if each.path in alone else each
        for each in culprits
    ]
    return sorted(found, key=lambda each: EFFECTS.index(each.effect or "unclear"))


def _rows(updates: list[Update]) -> list[str]:
    """One checksum for each update and rank."""
    labelled = all(update.labels.strip("|") for update in updates)
    return [part for u in updates for part in (u.labels if labelled else u.batches).split("|")]


def _same_rows(reference: Run, run: Run) -> bool:
    return all(a == b for a, b in zip(_rows(reference.updates), _rows(run.updates), strict=False))


def _losses(run: Run, count: int) -> np.ndarray:
    return np.array([math.nan if u.loss is None else u.loss for u in run.updates[:count]])


def _with_effect(culprit: Culprit, reference: Run, run: Run, chance: list[Run]) -> Culprit:
    if culprit.carrier in ("data", "rng") and not _same_rows(reference, run):
        before, ours, theirs = (
            set(_rows(reference.early)),
            _rows(reference.updates),
            _rows(run.updates),
        )
        counts = {
            "batches": len(theirs),
            "repeated": sum(b in before and a != b for a, b in zip(ours, theirs, strict=False)),
            "skipped": len(set(ours[: len(theirs)]) - set(theirs)),
        }
        return replace(culprit, effect="repeats data", impact=counts)
    effect, impact = _by_loss(reference, run, [other for other in chance if not other.failed])
    if effect == "harmless" and culprit.carrier in ("average", "buffers"):
        effect = "unclear"
        impact["reason"] = "But it is evaluation that reads this state, so check your own metric."
    return replace(culprit, effect=effect, impact=impact)


def _by_loss(reference: Run, run: Run, chance: list[Run]) -> tuple[str, dict[str, Any]]:
    count = min(len(each.updates) for each in (reference, run, *chance))
    ours, theirs = _losses(reference, count), _losses(run, count)
    known = np.isfinite(ours)
    if run.failed or not np.isfinite(theirs[known]).all():
        return "harmful", {
            "reason": "With this alone lost, the run fails or its loss is not finite."
        }
    if known.sum() < _LEAST_UPDATES:
        reason = (
            f"It takes the loss of {_LEAST_UPDATES} updates to tell; compare more with --steps."
        )
        return "unclear", {"reason": reason}
    window = int(np.clip(known.sum() // 10, 5, 50))

    def windows(losses: np.ndarray) -> np.ndarray:
        return np.lib.stride_tricks.sliding_window_view((losses - ours)[known], window)

    scale = float(np.abs(ours[known]).mean())
    scatter = [np.abs(windows(_losses(other, count)).mean(1)).max() for other in chance]
    margin = max(LEAST_MARGIN * scale, 2 * float(np.nanmax([0.0, *scatter])))
    excess, error = windows(theirs).mean(1), windows(theirs).std(1, ddof=1) / math.sqrt(window)
    # Runs with other draws show the scatter. Without any, each window's own has to do.
    effect = effect_of(excess - 2 * error, excess + 2 * error * (not chance), margin)
    if effect == "harmless" and margin > _WIDEST_MARGIN * scale:
        effect = "unclear"
    updates = np.array([each.update for each in reference.updates[:count]])[known][window - 1 :]
    every, worst = math.ceil(len(excess) / _POINTS), int(excess.argmax())
    impact = {
        "peak": float(excess[worst]),
        "peak_at": int(updates[worst]),
        "final": float(excess[-1]),
    }
    impact |= {"margin": margin, "window": window}
    shown: dict[str, Any] = {
        "update": updates[::every].tolist(),
        "excess": excess[::every].tolist(),
    }
    if effect == "unclear":
        shown["reason"] = "The loss scatters too much to tell; compare more updates with --steps."
    return effect, impact | shown
