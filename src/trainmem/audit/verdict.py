"""Judge one aligned pair of runs."""

import math
from dataclasses import replace
from typing import Any

from trainmem.audit.judging.divergence import BitForBit, Divergence, Unrepeated, update_of
from trainmem.audit.judging.noise import window_of
from trainmem.audit.outcome import Damage
from trainmem.audit.proving import impact, investigation
from trainmem.audit.proving.proof import Proof
from trainmem.audit.result import Audit
from trainmem.audit.running.alignment import Aligned, merge_lines
from trainmem.audit.running.runs import Run
from trainmem.script.events import Compared, DamageMeasured, Recorded

_LOSS_POINTS, _LOSS_BEFORE = 1000, 20  # of the curves that the result keeps


def judge(aligned: Aligned, resumed: Run, offset: int, repair: bool = True) -> Audit:
    """`offset` is the number of updates before the first of the training run."""
    reference = aligned.reference
    point = reference.sync.point
    if point.within_update:  # then the checkpoint holds the state from before that update
        *early, straddled = reference.early
        reference = replace(reference, early=early, updates=[straddled, *reference.updates])
    first = BitForBit(reference).divergence(resumed)
    result = Audit(
        verdict="exact",
        saved_after=offset + point.update - point.within_update,
        files=resumed.files,
        compared=_count(reference, len(resumed.updates)),
        skipped=sum(update.skipped for update in reference.updates),
        notes=_doubts(reference),
        world_size=reference.world_size,
        loss=_losses(reference, resumed, offset),
    )
    if first:
        result = replace(
            result,
            verdict="diverged",
            restored="no",
            first_step=offset + update_of(reference, first),
            lost_at=offset + update_of(reference, first),
            differs=_with_ending(first, reference, resumed),
            damage=None if point.within_update else _damage(reference, resumed, offset),
        )
    if not repair:
        return _from_two_runs(result, aligned, resumed)
    return _with_repeat(result, aligned, resumed, offset)


def _with_repeat(result: Audit, aligned: Aligned, resumed: Run, offset: int) -> Audit:
    reference = aligned.reference
    provable = result.verdict == "diverged" and not reference.sync.point.within_update
    in_training, in_resume = merge_lines(reference, resumed) if provable else ({}, {})
    repeat, unrepeated = _repeat(aligned, resumed, provable, in_training)
    if unrepeated:
        step, what = offset + unrepeated[0], unrepeated[1]
        result = replace(
            result, verdict="nondeterministic", first_step=step, differs=what, damage=None
        )
    if result.restored == "yes":
        idle = set() if unrepeated else set(repeat.suspects(Compared))
        return replace(result, without_effect=_unproved(aligned, resumed, idle).without_effect())
    if not provable or not window_of(repeat):
        return _without_proof(result, aligned)
    aligned.launcher.allow_side_by_side(resumed, aligned.saver.checkpoint)
    aligned = replace(aligned, further={"details": repeat.folder, "merge_lines": in_resume})
    if unrepeated or repeat.sync.point != reference.sync.point:
        repeat.files = repeat.files or reference.files
        aligned = replace(aligned, reference=repeat)
        answer = investigation.diagnose_nondeterministic(
            aligned, repeat, reference.averages, result.trials
        )
    else:
        answer = investigation.diagnose_deterministic(aligned, resumed, repeat, result.trials)
    culprits, proof = answer.culprits, answer.proof
    if aligned.launcher.common.get("impact") and proof.units:
        culprits = impact.priced(proof, culprits)
    return replace(
        result,
        restored=answer.restored,
        reason=answer.reason,
        noise=answer.noise,
        lost_at=None if answer.lost_at is None else offset + answer.lost_at,
        compared=_count(repeat, window_of(repeat)) if answer.noise else result.compared,
        culprits=culprits,
        without_effect=proof.without_effect() if answer.restored == "yes" else [],
    )


def _repeat(
    aligned: Aligned, resumed: Run, keep_details: bool, lines: dict[str, Any]
) -> tuple[Run, tuple[int, tuple[str, ...]] | None]:
    reference, unrepeated = aligned.reference, Unrepeated(aligned.reference)
    whole = aligned.launcher.common.get("impact")

    def enough(run: Run) -> bool:
        full = [own[-1].updates for own in run.by_rank(Recorded).values() if own[-1].full]
        kept = bool(full) and len(run.updates) >= min(full) and not whole
        return (kept or not keep_details) and unrepeated(run) is not None

    run = aligned.train(
        "training again",
        enough,
        role="repeat",
        merge_lines=lines,
        keep_details=keep_details,
        keep_batches=keep_details and "batches" in BitForBit(reference).fields(resumed),
    )
    return run, unrepeated(run, finished=True)


def _unproved(aligned: Aligned, resumed: Run, idle: set[str]) -> Proof:
    judge, averages = BitForBit(aligned.reference), aligned.reference.averages
    return investigation.proof_by(judge, aligned, resumed, idle, [], averages)


def _from_two_runs(result: Audit, aligned: Aligned, resumed: Run) -> Audit:
    """The load is free of noise, so what differs there is lost. What else differs is unknown."""
    proof = _unproved(aligned, resumed, set())
    note = "With --no-repair there was no second training run, so the script may not repeat at all."
    result = replace(result, notes=[*result.notes, note])
    if result.verdict == "exact":
        return replace(result, without_effect=proof.without_effect())
    if aligned.reference.sync.point.within_update:
        return _without_proof(replace(result, verdict="diverged"), aligned, repeatable=False)
    result = replace(result, culprits=proof.unconfirmed())
    if any(each.carrier in ("weights", "optimizer") for each in result.culprits):
        return result
    reason = "Two runs cannot tell lost state from rounding noise; audit without --no-repair."
    return replace(result, restored="unknown", reason=reason, lost_at=None)


def _without_proof(result: Audit, aligned: Aligned, repeatable: bool = True) -> Audit:
    reason = (
        "The script saves between a forward pass and its optimizer step, so the two runs' states "
        "cannot be laid side by side. Save after the step, and audit again."
        if aligned.reference.sync.point.within_update
        else "The second training run made no update after a save; save at a fixed update."
    )
    if repeatable and result.verdict == "diverged":
        return replace(result, notes=[*result.notes, reason])
    return replace(result, restored="unknown", reason=reason, lost_at=None)


def _count(run: Run, records: int) -> int:
    return len({each.update for each in run.updates[:records]})


def _with_ending(first: Divergence, reference: Run, resumed: Run) -> tuple[str, ...]:
    lengths = len(resumed.updates) - len(reference.updates)
    ending = ("longer",) if lengths > 0 else ("shorter",) if lengths < 0 else ()
    return tuple(dict.fromkeys(first.what + ending))


def _doubts(reference: Run) -> list[str]:
    updates = reference.early[-1:] + reference.updates
    if len(updates) > 1 and all(each.weights == updates[0].weights for each in updates):
        return ["The reference's weights never moved after the save, so agreement shows little."]
    return []


def _losses(reference: Run, resumed: Run, offset: int) -> dict[str, list[Any]] | None:
    """By update. Those of optimizers that step in turn are added."""
    early = reference.early[-_LOSS_BEFORE:]
    losses = [None] * len(early) + [each.loss for each in resumed.updates]
    rows: dict[int, list[float | None]] = {}
    for index, each in enumerate(early + reference.updates):
        row = rows.setdefault(offset + each.update, [None, None])
        for side, loss in enumerate((each.loss, *losses[index : index + 1])):
            row[side] = row[side] if loss is None else (row[side] or 0.0) + loss
    if not any(ours is not None for ours, _ in rows.values()):
        return None
    every = math.ceil(len(rows) / _LOSS_POINTS)
    updates = [update for i, update in enumerate(rows) if i < 3 * _LOSS_BEFORE or i % every == 0]
    return {
        "update": updates,
        "reference": [rows[update][0] for update in updates],
        "resumed": [rows[update][1] for update in updates],
    }


def _damage(reference: Run, resumed: Run, offset: int) -> Damage:
    """Each rank has measured its share of the weights."""
    if not resumed.on_all_ranks(DamageMeasured):
        return Damage()
    ranks = resumed.all(DamageMeasured)

    def whole(parts: list[dict[str, Any]]) -> dict[str, Any]:
        shares = [part["weights"] for part in parts]
        weights = None if None in shares else math.hypot(*shares)
        return {"weights": weights, "predictions": parts[0]["predictions"]}

    by_index = [{point["index"]: point for point in each.curve} for each in ranks]
    curve = [
        {
            "update": offset + reference.updates[index].update,
            **whole([own[index] for own in by_index]),
        }
        for index in by_index[0]
        if all(index in own for own in by_index)
    ]
    return Damage(curve, whole([each.ordinary for each in ranks]), ranks[0].metric)
