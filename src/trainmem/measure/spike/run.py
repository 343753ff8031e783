"""`tm.spike`: what caused a loss spike, and which remedy holds."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trainmem.errors import InputError
from trainmem.files import to_json
from trainmem.learner.batches import listed
from trainmem.learner.borrowing import borrowed
from trainmem.learner.engine import has_losses
from trainmem.learner.learner import Learner
from trainmem.learner.probe import materialised
from trainmem.measure.runner.description import describe, versions
from trainmem.measure.runner.work import built
from trainmem.measure.spike.batches import bad_rows, described_data
from trainmem.measure.spike.courses import BranchCourse, Window
from trainmem.measure.spike.damage import transplants
from trainmem.measure.spike.inquiry import Inquiry
from trainmem.measure.spike.names import WITHOUT, stays_slow, trial_name
from trainmem.measure.spike.remedies import Remedies
from trainmem.measure.spike.result import SpikeResult
from trainmem.state.optimizers import innermost
from trainmem.state.ranks import in_lockstep, lockstep_rank
from trainmem.state.rng import global_state_preserved

LEAST_UPDATES = 8


def spike(
    source: Any, updates: Iterable[Any], probe: Any, *, out: str | Path | None = None
) -> SpikeResult:
    """Find a loss spike among some updates, prove its cause, and try remedies.

    A cause is named only if a rerun without it has no spike. A remedy is recommended only if it
    holds from several starts to the last update, so give updates until well past the spike.

    Args:
        source: A `Learner` as it is some updates before the spike, or `build(seed)` for one.
        updates: The batches from there on, in the order of training; or a capture's `updates`.
        probe: Labelled, held-out batches, or a `Dataset`. The first 8 batches are read.
        out: A folder to save the result in.

    Returns:
        A result that prints its finding. `culprits` lists each one's `update`, counted from 1 at
        the start of training, and `recommendation` names a remedy.

    Example:
        >>> import torch, trainmem as tm
        >>> _ = torch.manual_seed(0)
        >>> model, x = torch.nn.Linear(4, 1), torch.randn(25, 64, 4)
        >>> loss = lambda model, batch: (model(batch[0]) - batch[1]).square().mean()
        >>> learner = tm.Learner(model, torch.optim.SGD(model.parameters(), 0.02), loss=loss)
        >>> batches = [(rows, model(rows).detach() + torch.randn(64, 1)) for rows in x]
        >>> batches[11] = (batches[11][0] * 30, batches[11][1])
        >>> [each["update"] for each in tm.spike(learner, batches[:24], batches[24:]).culprits]
        [12]
    """
    return explain_spike(source, updates, probe, out)


def explain_spike(
    source: Any,
    updates: Iterable[Any],
    probe: Any,
    out: str | Path | None,
    count: int | None = None,
) -> SpikeResult:
    """The spike is looked for in the first `count` updates, and remedies are tried on all."""
    batches = listed(updates, "updates")
    with global_state_preserved():
        learner = source if isinstance(source, Learner) else _built(source)
        size = learner.accumulate
        grouped = [batches[at : at + size] for at in range(0, len(batches) - size + 1, size)]
        if len(grouped) < LEAST_UPDATES:
            raise InputError(f"A spike takes at least {LEAST_UPDATES} updates, not {len(grouped)}.")
        count = min(count or len(grouped), len(grouped))
        with in_lockstep(learner.on_all_ranks):
            result = _explained(learner, grouped, count, materialised(probe))
            if out is not None and not lockstep_rank():
                result.save(out)
    return result


def _built(build: Any) -> Learner:
    if not callable(build) or hasattr(build, "parameters"):
        raise InputError(
            f"The first argument must be a trainmem.Learner, not {type(build).__name__}."
        )
    return built(build, 0)


def _explained(
    learner: Learner, updates: list[list[Any]], count: int, probe: list[Any]
) -> SpikeResult:
    before = _updates_before(learner, updates[0][0])
    first = (before or 0) + 1
    with borrowed(learner, probe, None, updates[0][:1]) as loop:
        if not has_losses(loop.probe):
            raise InputError(
                "The loss could not be computed on the probe; give it labelled batches."
            )
        inquiry = Inquiry(Window(loop, updates, count))
        inquiry.run()
        about: dict[str, Any] = {"first": first, "cause": inquiry.cause, "culprits": []}
        if inquiry.cause != "none":
            about |= _about_the_cause(inquiry, first)
            about |= _about_remedies(inquiry, first, about)
        about["replays"] = inquiry.window.replayed / len(updates)
        described = describe(loop)
    unknown = "The optimizer keeps no count, so updates are counted from the first that was given."
    manifest = {
        "measurement": "spike",
        "spike": about,
        "learner": described,
        "versions": versions(),
        "cautions": [unknown] if before is None else [],
        **({"capture": learner.capture} if learner.capture else {}),
    }
    frame = pd.concat([_table(name, course, first) for name, course in inquiry.courses.items()])
    return SpikeResult(frame.reset_index(drop=True), json.loads(to_json(manifest)))


def _about_the_cause(inquiry: Inquiry, first: int) -> dict[str, Any]:
    """This adds the courses that show the culprits' influence and damage."""
    spike, window, facts = inquiry.spike, inquiry.window, dict(inquiry.facts)
    if "at" in facts:
        facts["update"] = first + facts.pop("at")
    for updates, course in inquiry.search.without.items():
        if len(updates) == 1:
            inquiry.courses[f"{WITHOUT}{first + min(updates)}"] = course
    excess: dict[str, float] = {}
    if inquiry.culprits:
        courses, excess = transplants(inquiry)
        inquiry.courses |= courses
    ordinary = int(
        np.argsort(inquiry.original.loss[: max(1, spike.onset - 1)])[(spike.onset - 1) // 2]
    )
    culprits = [
        {
            "update": first + at,
            "data": described_data(window.updates[: window.count], at),
            "rows": bad_rows(window, at, ordinary),
        }
        for at in inquiry.culprits
    ]
    return {
        "curve": "held_out" if inquiry.of_held_out else "loss",
        # The reading after an update also has what the script did before the next one.
        "onset": max(first + spike.onset - 1, facts["update"] if "line" in facts else 0),
        "peak": first + spike.peak - 1,
        "level": spike.level,
        "facts": facts,
        "ruled_out": inquiry.ruled_out,
        "culprits": culprits,
        "excess": excess,
        "decay": _decays(window.loop.learner),
    }


def _about_remedies(inquiry: Inquiry, first: int, about: dict[str, Any]) -> dict[str, Any]:
    """This adds the course of each trial."""
    remedies = Remedies(inquiry)
    later = len(inquiry.window.updates) - 1 - max(inquiry.culprits, default=0)
    is_slow = stays_slow(about, later)
    recommendation = remedies.recommend(stays_slow=is_slow)
    trials = []
    for trial in remedies.trials:
        start = first - 1 + trial.start
        inquiry.courses[trial_name(trial.remedy, start)] = trial.course
        spikes_at = None if trial.spikes_at is None else first + trial.spikes_at
        holds = remedies.holds(trial)
        trials.append(
            {"remedy": trial.remedy, "start": start, "spikes_at": spikes_at, "holds": holds}
        )
    return {
        "trials": trials,
        "recommendation": recommendation,
        "stays_slow": is_slow,
        "margin": remedies.margin,
        "clip": float(f"{remedies.clip:.2g}"),
        "noticed": first + remedies.noticed - 1,
    }


def _decays(learner: Learner) -> dict[str, float]:
    """The share of each moment that an update keeps, where the optimizer's settings say so."""
    group = learner.optimizers[0].param_groups[0]
    betas = group.get("betas") or (group.get("momentum"), group.get("alpha"))
    pairs = zip(("first moment", "second moment"), betas, strict=False)
    return {name: float(beta) for name, beta in pairs if beta and 0 < beta < 1}


def _updates_before(learner: Learner, batch: Any) -> int | None:
    """The optimizer's count, since a recording of a resume counts from that resume."""
    cores = [core for optimizer in learner.optimizers for core in innermost(optimizer)]
    slots = [of_parameter for core in cores for of_parameter in getattr(core, "state", {}).values()]
    counts = [
        int(of_parameter["step"])
        for of_parameter in slots
        if isinstance(of_parameter, dict) and "step" in of_parameter
    ]
    if learner.capture:
        at = learner.capture["at"]
        return max([at, *counts]) + int(batch["update"]) - at - 1
    counts = counts or [
        scheduler.last_epoch for scheduler in learner.schedulers if hasattr(scheduler, "last_epoch")
    ]
    return max(counts, default=None)


def _table(name: str, course: BranchCourse, first: int) -> pd.DataFrame:
    """A row for the start, and one for after each update."""
    columns = {"loss": course.loss, "gradient_norm": course.gradient, "rate": course.rate}
    return pd.DataFrame(
        {
            "branch": name,
            "update": first - 1 + np.arange(len(course.held_out)),
            "held_out": course.held_out,
            **{column: np.append(np.nan, values) for column, values in columns.items()},
        }
    )
