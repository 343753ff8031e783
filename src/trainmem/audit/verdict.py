"""Judge one aligned pair of runs."""

import logging
import shutil
from dataclasses import replace
from typing import Any

from trainmem.audit.alignment import Aligned, merge_lines
from trainmem.audit.beyond import SAVES_WITHIN_AN_UPDATE, with_doubts, with_latent
from trainmem.audit.judging import curves
from trainmem.audit.judging.divergence import BitForBit, Unrepeated, in_length, update_of
from trainmem.audit.judging.noise import WithinNoise, window_of
from trainmem.audit.proving.case import open_case
from trainmem.audit.proving.investigation import (
    Answer,
    diagnose_deterministic,
    diagnose_nondeterministic,
)
from trainmem.audit.proving.latent import Schedules
from trainmem.audit.proving.proof import Proof
from trainmem.audit.result import Audit
from trainmem.audit.wording import notes
from trainmem.audit.wording.findings import in_words
from trainmem.launch.events import Compared, Recorded
from trainmem.launch.plans import MergeLines, RepeatPlan
from trainmem.launch.runs import Run
from trainmem.state.divergence import Divergence

log = logging.getLogger(__name__)


def judge(aligned: Aligned, resumed: Run, offset: int) -> Audit:
    """`offset` is the number of updates before the first of the training run."""
    result = _compared(aligned, resumed, offset)
    for run in (aligned.reference, resumed):
        run.drop_pool()  # it has only the weights for the damage, which is now measured
    if not aligned.launcher.options.repair:
        result = _from_two_runs(result, aligned, resumed)
        return with_doubts(result, aligned.reference, resumed, None)
    return _with_repeat(result, aligned, resumed, offset)


def _compared(aligned: Aligned, resumed: Run, offset: int) -> Audit:
    """What the checksums of the two runs say by themselves."""
    reference = aligned.reference
    point = reference.sync.point
    if point.within_update:  # then the checkpoint holds the state from before that update
        *early, straddled = reference.early
        reference = replace(reference, early=early, updates=[straddled, *reference.updates])
    result = Audit(
        verdict="exact",
        saved_after=offset + point.update - point.within_update,
        files=resumed.files,
        compared=_count(reference, len(resumed.updates)),
        skipped=sum(update.skipped for update in reference.updates),
        notes=notes.on_reference(reference),
        world_size=reference.world_size,
        loss=curves.losses(reference, resumed, offset),
    )
    first = BitForBit(reference).divergence(resumed)
    log.debug("Bit for bit, the resume first differs at %s.", first)
    if first is None:
        return result
    ending = in_length(len(reference.updates), len(resumed.updates))
    first_step = offset + update_of(reference.updates, first)
    return replace(
        result,
        verdict="diverged",
        restored="no",
        first_step=first_step,
        lost_at=first_step,
        differs=in_words([*first.names, *(ending.names if ending else ())]),
        damage=None if point.within_update else curves.damage(reference, resumed, offset),
    )


def _with_repeat(result: Audit, aligned: Aligned, resumed: Run, offset: int) -> Audit:
    reference = aligned.reference
    within_update = reference.sync.point.within_update
    provable = result.verdict == "diverged" and not within_update
    in_training, in_resume = merge_lines(reference, resumed) if provable else ([], [])
    log.debug("The merge lines are %s in training and %s in the resume.", in_training, in_resume)
    repeat, unrepeated = _repeat(aligned, resumed, provable, in_training)
    log.debug("The second training run first differs at %s.", unrepeated)
    if unrepeated:
        result = replace(
            result,
            verdict="nondeterministic",
            first_step=offset + update_of(reference.early + reference.updates, unrepeated),
            differs=in_words(unrepeated.names),
            damage=None,
        )
    schedules = Schedules(reference, resumed)
    if result.restored == "yes":
        idle = {} if unrepeated else repeat.suspects(Compared)
        case = open_case(aligned, BitForBit(reference), resumed, idle, reference.averages)
        result = with_latent(result, case, Proof(), schedules)
        return with_doubts(result, reference, resumed, repeat)
    if within_update:
        return _without_proof(result, SAVES_WITHIN_AN_UPDATE)
    if not window_of(repeat):
        reason = "The second training run made no update after a save; save at a fixed update."
        return _without_proof(result, reason)
    aligned.launcher.allow_side_by_side(resumed, aligned.checkpoint)
    # Only a run's own resume shares its past, and only the repeat has kept the details.
    aligned = replace(aligned.with_reference(repeat), details=repeat.folder, merge_lines=in_resume)
    if unrepeated or repeat.sync.point != reference.sync.point:
        answer = diagnose_nondeterministic(
            aligned, reference.averages, _is_plainly_lost(resumed, repeat)
        )
    else:
        answer = diagnose_deterministic(aligned, resumed, reference)
    result = with_latent(_with_answer(result, answer, offset), answer.case, answer.proof, schedules)
    return with_doubts(result, reference, resumed, repeat)


def _is_plainly_lost(resumed: Run, repeat: Run) -> bool:
    """For a large model: does the load lose what the very first step reads?"""
    is_large = any(event.is_large for event in repeat.all(Recorded))
    suspects = resumed.suspects(Compared).values()
    return is_large and any(s.carrier in ("weights", "optimizer") and s.lost for s in suspects)


def _with_answer(result: Audit, answer: Answer, offset: int) -> Audit:
    case = answer.case
    culprits = answer.culprits
    if case.aligned.launcher.options.impact and answer.proof.repairs:
        from trainmem.audit.proving.impact import priced  # SciPy is slow to import

        culprits = priced(case, answer.proof)
    if isinstance(judge := case.judge, WithinNoise):
        compared = _count(judge.reference, judge.window)
        result = replace(result, noise=_noise_figures(judge), compared=compared)
    return replace(
        result,
        restored=answer.restored,
        reason=answer.reason,
        lost_at=None if answer.lost_at is None else offset + answer.lost_at,
        culprits=culprits,
        trials=answer.proof.trials,
    )


def _noise_figures(judge: WithinNoise) -> dict[str, Any]:
    relative = judge.noise.relative
    figures = {("averages" if name == "average" else name): gap for name, gap in relative.items()}
    return figures | {"updates": judge.window}


def _repeat(
    aligned: Aligned, resumed: Run, keep_details: bool, lines: MergeLines
) -> tuple[Run, Divergence | None]:
    """The second training run, and where it differs from the first."""
    unrepeated = Unrepeated(aligned.reference)

    def enough(run: Run) -> bool:
        if keep_details:
            has_all = 0 < window_of(run) < len(run.updates) and not aligned.launcher.options.impact
            return has_all and _is_plainly_lost(resumed, run) and unrepeated(run) is not None
        return unrepeated(run) is not None

    other_batches = "data" in BitForBit(aligned.reference).carriers(resumed)
    plan = RepeatPlan(
        aligned.save,
        keep_checkpoint=keep_details and not aligned.interrupted,
        baseline=aligned.baseline,
        merge_lines=lines,
        keep_details=keep_details,
        keep_batches=keep_details and other_batches,
        suspects=list(resumed.suspects(Compared)),
    )
    if plan.keep_checkpoint:  # its own then serves all later resumes
        shutil.rmtree(aligned.checkpoint)
    run = aligned.train("training again", plan, enough)
    if plan.keep_checkpoint:
        aligned.checkpoint.symlink_to(run.checkpoint)
    return run, unrepeated(run, finished=True)


def _from_two_runs(result: Audit, aligned: Aligned, resumed: Run) -> Audit:
    """The load is free of noise, so what differs there is lost. What else differs is unknown."""
    reference = aligned.reference
    case = open_case(aligned, BitForBit(reference), resumed, (), reference.averages)
    result = result.with_note(
        "With --no-repair there was no second training run, so the script may not repeat at all."
    )
    if result.verdict == "exact":
        return with_latent(result, case, Proof(), Schedules(reference, resumed))
    if reference.sync.point.within_update:
        return _unknown(result, SAVES_WITHIN_AN_UPDATE)
    result = replace(result, culprits=case.unconfirmed())
    if any(culprit.carrier in ("weights", "optimizer") for culprit in result.culprits):
        return result
    reason = "Two runs cannot tell lost state from rounding noise; audit without --no-repair."
    return _unknown(result, reason)


def _without_proof(result: Audit, reason: str) -> Audit:
    """If training repeats, a resume that differs has lost something, whatever it is."""
    return result.with_note(reason) if result.verdict == "diverged" else _unknown(result, reason)


def _unknown(result: Audit, reason: str) -> Audit:
    return replace(result, restored="unknown", reason=reason, lost_at=None)


def _count(run: Run, records: int) -> int:
    """Optimizers that step in turn make several records of one update."""
    return len({record.update for record in run.updates[:records]})
