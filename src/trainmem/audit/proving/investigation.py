"""From a resume that differs from the reference to evidence: was state lost, and which?

If two training runs agree bit for bit, a complete resume should too, and `diagnose_deterministic`
looks for the repair that makes it. If they do not, `diagnose_nondeterministic` allows for the
rounding noise that it measures. In both, `aligned.reference` is the second training run, which has
kept what repairs need.
"""

import logging
from dataclasses import dataclass, replace

from trainmem.audit.alignment import Aligned
from trainmem.audit.judging.divergence import BitForBit, update_of
from trainmem.audit.judging.noise import WithinNoise
from trainmem.audit.outcome import AuditEvidence
from trainmem.audit.proving.calibration import case_under_noise
from trainmem.audit.proving.case import Case, open_case
from trainmem.audit.proving.proof import Proof, prove
from trainmem.audit.proving.search import names_of
from trainmem.launch.budget import OutOfRuns
from trainmem.launch.events import Compared, Kept
from trainmem.launch.runs import Run
from trainmem.launch.suspect import BATCH_ORDER
from trainmem.state.carriers import TABLE
from trainmem.state.decision import Evidence
from trainmem.state.divergence import BATCH, Divergence
from trainmem.stats.tolerances import LARGE, TOO_NOISY

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Investigation:
    evidence: AuditEvidence
    case: Case
    proof: Proof
    lost_at: int | None = None  # the first update that differs by more than rounding


def _lost(case: Case, proof: Proof, lost_at: int) -> Investigation:
    evidence = Evidence("no", culprits=proof.culprits or case.unconfirmed())
    return Investigation(evidence, case, proof, lost_at)


def _in_doubt(case: Case, proof: Proof, reason: str) -> Investigation:
    return Investigation(Evidence("unknown", reason, case.unconfirmed()), case, proof)


def diagnose_deterministic(aligned: Aligned, resumed: Run, reference: Run) -> Investigation:
    """`reference` is the first training run, from whose checkpoint `resumed` has started."""
    # What differs even between the two training runs, which agree, has no effect: a timer, say.
    idle = aligned.reference.suspects(Compared)
    case = open_case(aligned, BitForBit(reference), resumed, idle, reference.averages)
    first = case.judge.divergence(resumed)
    assert first is not None
    lost_at = update_of(reference.updates, first)
    # If DDP sums in another order, not even a complete resume agrees, so no repair could.
    buckets_rebuilt = first.index == 0 and _sums_in_another_order(reference)
    proof = Proof() if buckets_rebuilt else prove(case)
    try:
        if proof.culprits and _is_reproducible(case, proof, first):
            return _lost(case, proof, lost_at)
        # The bits may differ by rounding alone. Compare again, allowing for that.
        log.debug("No lost state explains the other bits, so the runs are compared up to rounding.")
        noisy_case, judge = case_under_noise(aligned, reference.averages)
    except OutOfRuns:
        if proof.culprits or BATCH in first.names or (case.suspects.typed and not buckets_rebuilt):
            return _lost(case, proof, lost_at)
        reason = aligned.launcher.why_no_run("rounding could be told from lost state")
        return _in_doubt(case, proof, reason)
    has_noise = judge.noise.largest > 0
    # Search again, unless the first search found nothing and this one would see the same runs.
    search = has_noise or buckets_rebuilt or bool(proof.culprits)
    under_noise = check_under_noise(noisy_case, judge, search=search)
    trials = [*proof.trials, *under_noise.proof.trials]
    under_noise = replace(under_noise, proof=replace(under_noise.proof, trials=trials))
    if under_noise.lost_at is not None or has_noise:
        return under_noise
    if gap := judge.largest_gap(noisy_case.resumed, first.index):
        reason = under_noise.evidence.reason or _why_it_rounds_otherwise(gap, buckets_rebuilt)
        return replace(under_noise, evidence=replace(under_noise.evidence, reason=reason))
    # No gradient or weight is off at that update, so rounding does not explain the difference.
    if case.judge.divergence(noisy_case.resumed):
        return _lost(case, Proof(trials=trials), lost_at)
    reason = "One resume differed from the uninterrupted run, and the next did not. Audit again."
    return _in_doubt(noisy_case, under_noise.proof, reason)


def diagnose_nondeterministic(
    aligned: Aligned, averages: list[str], in_brief: bool
) -> Investigation:
    """`averages` name the moving averages of the weights, which are compared too.

    `in_brief` says that a loss is as good as certain, so that short runs will do to prove it.
    """
    case, judge = case_under_noise(aligned, averages, in_brief=in_brief)
    return check_under_noise(case, judge, search=True)


def _sums_in_another_order(reference: Run) -> bool:
    """A sum of two terms is the same in any order, so that takes three ranks or more."""
    return reference.world_size > 2 and any(kept.rebuilds_buckets for kept in reference.all(Kept))


def _is_reproducible(case: Case, proof: Proof, first: Divergence) -> bool:
    """Is the divergence real, and not a rare rounding that a trial escaped by luck?

    That doubt remains only if it came late, on the right batches, and only plain variables are
    blamed for it. Then one more resume, with nothing put back, must diverge in the same way.
    """
    blames_typed_state = not set(names_of(proof.repairs.values())).isdisjoint(case.suspects.typed)
    if first.index == 0 or BATCH in first.names or blames_typed_state:
        return True
    aligned = case.aligned
    order = aligned.resume("resuming again", aligned.repair_plan(), case.judge.early_stop())
    return case.judge.divergence(aligned.launcher.run(order)) == first


def check_under_noise(case: Case, judge: WithinNoise, *, search: bool) -> Investigation:
    """`search` says whether to look for the cause of a divergence by repair."""
    first = judge.divergence(case.resumed)
    log.debug("Beyond the noise, the resume first differs at %s.", first)
    how = "differs by more than" if first else "agrees up to"
    case.aligned.launcher.tell(f"the resume {how} rounding")
    proof = prove(case) if first and search else Proof()
    if not proof.culprits and (doubt := _doubt(case, judge, first)):
        return _in_doubt(case, proof, doubt)
    if first:
        return _lost(case, proof, update_of(judge.reference.updates, first))
    return Investigation(Evidence("yes"), case, proof)


def _doubt(case: Case, judge: WithinNoise, first: Divergence | None) -> str:
    """Why the comparison under noise cannot be trusted, or "" if it can."""
    if BATCH_ORDER in case.always:  # the noise could be measured only on the reference's batches
        return (
            "Two resumes of one checkpoint get different batches, even with every generator put "
            "back, so the data's position cannot be checked. Something draws fresh entropy, such "
            "as default_rng() in a data set; give it a seed, or pass --seed."
        )
    if first is None:
        return _why_agreement_shows_little(case, judge)
    unexplained = not case.suspects.likely and BATCH not in first.names
    if unexplained and first.index == 0 and 0 < judge.largest_gap(case.resumed, 0) <= LARGE:
        return (
            "Nothing that training reads was seen to differ after the load, and yet the first "
            "update differs a little. Each process may have chosen its own kernels, as with "
            "cudnn.benchmark or an autotuner. Pass --deterministic, or audit in float32."
        )
    if judge.noise.largest and first.index >= judge.window:
        return (
            f"The runs agree up to rounding for {judge.window} updates. Later the resume gets "
            "other rates or batches, or ends elsewhere, and no repair mends that. If a noisy value "
            "decides on those, as under a plateau scheduler, that is chance; pass --deterministic."
        )
    if judge.noise.largest and first.index == 0 and judge.may_be_one_rounding(case.resumed):
        return (
            "The first update after the load differs by a little more than the measured noise, and "
            "no later one does, so it may be one unlucky rounding. Audit again, or pass "
            "--deterministic."
        )
    return ""


def _why_agreement_shows_little(case: Case, judge: WithinNoise) -> str:
    suspects = case.suspects
    level = judge.noise.relative["gradients"]
    pairs = zip(judge.reference.updates, case.resumed.updates, strict=False)
    other_batches = any(right.batches != resumed.batches for right, resumed in pairs)
    if level > TOO_NOISY and (suspects.likely or other_batches):
        return (
            f"The gradients of two resumes differ by up to {level:.0%} of their norm, which would "
            "hide a loss of state. Pass --deterministic and --seed, or audit in float32."
        )
    hidden = [
        name
        for name in suspects.typed
        if TABLE[suspects.by_name[name].carrier or "other"].feeds_step
    ]
    if hidden and judge.noise.in_the_step:
        return (
            f"The load does not restore {suspects.listed(hidden)} bit for bit, but the "
            "optimizer's step is too noisy to show whether that matters. Turn off its random "
            "rounding for the audit."
        )
    return ""


def _why_it_rounds_otherwise(gap: float, buckets_rebuilt: bool) -> str:
    cause = "A new process may choose other kernels, or lay its tensors out differently."
    if buckets_rebuilt:
        cause = (
            "DDP rebuilds its gradient buckets after its first iteration, so on three ranks or "
            "more the first resumed update is summed in another order."
        )
    return f"The first gap is rounding, {gap:.1g} in relative size. {cause}"
