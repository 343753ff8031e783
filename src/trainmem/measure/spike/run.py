"""`tm.spike`: which batch caused a loss spike, how long it acts, and what to do."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from trainmem.errors import InputError
from trainmem.files import to_json
from trainmem.learner.batches import listed
from trainmem.learner.borrowing import borrowed
from trainmem.learner.engine import has_losses
from trainmem.learner.learner import Learner
from trainmem.learner.probe import materialised
from trainmem.measure.runner.description import describe, versions
from trainmem.measure.runner.work import built
from trainmem.measure.spike.courses import BranchCourse, Window
from trainmem.measure.spike.inquiry import Inquiry, held_out
from trainmem.measure.spike.result import SpikeResult
from trainmem.state.compare import dtype_name
from trainmem.state.optimizers import innermost
from trainmem.state.ranks import gathered, in_lockstep, lockstep_rank
from trainmem.state.rng import global_state_preserved
from trainmem.state.values import tensors

LEAST_UPDATES = 8
_SHOWN = 12  # values of the most unusual row
_MOST_TENSORS = 6


def spike(
    source: Any, updates: Iterable[Any], probe: Any, *, out: str | Path | None = None
) -> SpikeResult:
    """Find a loss spike among some updates, name the batches at fault, and compare the remedies.

    A culprit is an update without which the held-out loss does not spike. That is tested by
    training again without it.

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
    batches = listed(updates, "updates")
    with global_state_preserved():
        learner = source if isinstance(source, Learner) else _built(source)
        size = learner.accumulate
        grouped = [batches[at : at + size] for at in range(0, len(batches) - size + 1, size)]
        if len(grouped) < LEAST_UPDATES:
            raise InputError(f"A spike takes at least {LEAST_UPDATES} updates, not {len(grouped)}.")
        with in_lockstep(learner.on_all_ranks):
            result = _explained(learner, grouped, materialised(probe))
            if out is not None and not lockstep_rank():
                result.save(out)
    return result


def _built(build: Any) -> Learner:
    if not callable(build) or hasattr(build, "parameters"):
        raise InputError(
            f"The first argument must be a trainmem.Learner, not {type(build).__name__}."
        )
    return built(build, 0)


def _explained(learner: Learner, updates: list[list[Any]], probe: list[Any]) -> SpikeResult:
    before = _updates_before(learner, updates[0][0])
    first = (before or 0) + 1
    with borrowed(learner, probe, None, updates[0][:1]) as loop:
        if not has_losses(loop.probe):
            raise InputError(
                "The loss could not be computed on the probe; give it labelled batches."
            )
        inquiry = Inquiry(Window(loop, updates))
        inquiry.run()
        described = describe(loop)
    spike = inquiry.spike
    about: dict[str, Any] = {
        "first": first,
        "cause": inquiry.cause,
        "replays": inquiry.window.replayed / len(updates),
        "culprits": [{"update": first + at, "data": _data(updates, at)} for at in inquiry.culprits],
        "jump": None if inquiry.jump is None else first + inquiry.jump,
    }
    courses = dict(inquiry.courses)
    if spike:
        about |= {"onset": first + spike.onset - 1, "peak": first + spike.peak - 1}
        about |= {"level": spike.level, "threshold": spike.threshold, "clip": inquiry.clip}
        about |= {"excess": inquiry.excess, "decay": _decays(learner)}
        about["noticed"] = first + inquiry.noticed - 1
        alone = {min(key): course for key, course in inquiry.without.items() if len(key) == 1}
        courses |= {f"without update {first + at}": course for at, course in alone.items()}
    unknown = "The optimizer keeps no count, so updates are counted from the first that was given."
    manifest = {
        "measurement": "spike",
        "spike": about,
        "learner": described,
        "versions": versions(),
        "cautions": [unknown] if before is None else [],
        **({"capture": learner.capture} if learner.capture else {}),
    }
    frame = pd.concat([_table(name, course, first) for name, course in courses.items()])
    return SpikeResult(frame.reset_index(drop=True), json.loads(to_json(manifest)))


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
            "update": first - 1 + np.arange(len(course.probe)),
            "held_out": held_out(course),
            **{column: np.append(np.nan, values) for column, values in columns.items()},
        }
    )


def _data(updates: Sequence[Sequence[Any]], index: int) -> list[dict[str, Any]]:
    """Its tensors beside those of the other updates, the most unusual first, from any rank."""

    def tensors_of(batches: Sequence[Any]) -> list[Tensor]:
        held = [batch["data"] if hasattr(batch, "tape") else batch for batch in batches]
        return [tensor for tensor in tensors(held) if tensor.numel()]

    others = [tensors_of(batches) for at, batches in enumerate(updates) if at != index]
    described = [
        _described(place, tensor, [other[place] for other in others if place < len(other)])
        for place, tensor in enumerate(tensors_of(updates[index]))
    ]
    of_ranks = gathered(described)
    every = [{**entry, "rank": rank} for rank, some in enumerate(of_ranks) for entry in some]
    return sorted(every, key=lambda entry: -entry["unusual"])[:_MOST_TENSORS]


def _figure(tensor: Tensor) -> float:
    """Of numbers, their root mean square. Of tokens or classes, how many are distinct."""
    if tensor.is_floating_point():
        return float(tensor.detach().cpu().double().square().mean().sqrt())
    return float(len(tensor.unique()))


def _described(place: int, tensor: Tensor, others: list[Tensor]) -> dict[str, Any]:
    figure = _figure(tensor)
    usual = float(np.median([_figure(other) for other in others])) if others else figure
    ratio = np.log(max(figure, 1e-30) / max(usual, 1e-30))
    rows = tensor.detach().cpu().reshape(len(tensor) if tensor.ndim > 1 else 1, -1)
    sizes = [
        abs(
            np.nan_to_num(_figure(row), nan=np.inf)
            - (usual if tensor.is_floating_point() else rows.shape[1])
        )
        for row in rows
    ]
    row = int(np.argmax(sizes))
    return {
        "tensor": place,
        "dtype": dtype_name(tensor),
        "shape": list(tensor.shape),
        "statistic": "root mean square" if tensor.is_floating_point() else "distinct values",
        "value": figure,
        "usual": usual,
        "unusual": float(np.nan_to_num(abs(ratio), nan=1e3, posinf=1e3)),
        "row": row,
        "begins": rows[row, :_SHOWN].tolist(),
    }
