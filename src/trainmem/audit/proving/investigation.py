"""From a resume that differs to an answer: was state lost, and which?

A suspect is a value that differs after the load. An idle one, such as a timer, differs between any
two runs without affecting training. A carrier is a kind of state, such as "optimizer" or "rng".
"""

from dataclasses import dataclass, field
from typing import Any

from trainmem.audit.judging.divergence import BitForBit, Divergence, Judge, update_of
from trainmem.audit.judging.noise import TOO_NOISY, WithinNoise
from trainmem.audit.outcome import Culprit
from trainmem.audit.proving.proof import Proof
from trainmem.audit.proving.suspects import gather
from trainmem.audit.running import checks
from trainmem.audit.running.alignment import Aligned
from trainmem.audit.running.runs import Run
from trainmem.script.events import Compared
from trainmem.script.protocol import BATCH_ORDER

_READ_BY_A_STEP = ("weights", "optimizer", "gradients")
_ROUNDING = 1e-4  # a relative gap this small is rounding, even if a generator causes it


@dataclass
class Answer:
    restored: str
    proof: Proof
    culprits: list[Culprit] = field(default_factory=list)
    reason: str = ""  # why it is unknown, or why the bits differ though all was restored
    noise: dict[str, Any] | None = None
    lost_at: int | None = None  # the first update that differs by more than the noise


def proof_by(
    judge: Judge,
    aligned: Aligned,
    resumed: Run,
    idle: set[str],
    trials: list[Any],
    averages: list[str],
) -> Proof:
    order = "batches" in judge.fields(resumed)
    suspects = gather(aligned.reference, resumed, idle=idle, averages=averages, order=order)
    return Proof(aligned, judge, suspects, resumed, trials)


def diagnose_deterministic(
    aligned: Aligned, resumed: Run, repeat: Run, trials: list[Any]
) -> Answer:
    """Two training runs agree bit for bit, so a complete resume should too."""
    reference, judge = aligned.reference, BitForBit(aligned.reference)
    first = judge.divergence(resumed)
    assert first is not None
    idle = set(repeat.suspects(Compared))
    proof = proof_by(judge, aligned, resumed, idle, trials, reference.averages)
    # DDP sums over three ranks or more in another order in its first iteration than ever after.
    reordered = reference.world_size > 2 and first.index == 0
    culprits = None if reordered else proof.culprits()
    if culprits and _differs_again(proof, first):
        return Answer("no", proof, culprits, lost_at=update_of(reference, first))
    answer = diagnose_nondeterministic(
        aligned, repeat, reference.averages, trials, search=reordered or bool(culprits)
    )
    noise = answer.proof.judge
    assert isinstance(noise, WithinNoise)
    if answer.restored == "no" or any(noise.relative.values()):
        return answer
    if not (rounding := noise.largest(answer.proof.resumed, first.index)):
        return Answer("no", proof, proof.unconfirmed(), lost_at=update_of(reference, first))
    cause = (
        "DDP rebuilds its gradient buckets after its first iteration, so on three ranks or more "
        "the first resumed update is summed in another order."
        if reordered
        else "A new process may choose other kernels, or lay its tensors out differently."
    )
    answer.reason = (
        answer.reason or f"The first gap is rounding, {rounding:.1g} in relative size. {cause}"
    )
    return answer


def _differs_again(proof: Proof, first: Divergence) -> bool:
    """Check that the mismatch comes again. If it is rare rounding, a repair may agree by luck."""
    blamed = [proof.suspects.by_name[name] for unit in proof.units.values() for name in unit]
    if first.index == 0 or first.what[0] == "batches" or any(each.carrier for each in blamed):
        return True
    again = proof.aligned.launcher.run(
        proof.aligned.resume("resuming again", proof.judge.decided())
    )
    return proof.judge.divergence(again) == first


def diagnose_nondeterministic(
    aligned: Aligned, repeat: Run, averages: list[str], trials: list[Any], search: bool = True
) -> Answer:
    """`repeat` is the training run whose gradients every resume replays."""
    judge = WithinNoise(repeat, averages)
    resumed, idle, always = _measure(aligned, judge)
    proof = proof_by(judge, aligned, resumed, idle, trials, averages)
    proof.always = always
    found = judge.divergence(resumed)
    answer = Answer("yes", proof, noise={**judge.relative, "updates": judge.window})
    if found and (search or any(judge.relative.values())) and (culprits := proof.culprits()):
        answer.restored, answer.culprits = "no", culprits
    elif reason := _why_unknown(proof, judge, found):
        answer.restored, answer.reason, answer.culprits = "unknown", reason, proof.unconfirmed()
    elif found:
        answer.restored, answer.culprits = "no", proof.unconfirmed()
    if found and answer.restored == "no":
        answer.lost_at = update_of(repeat, found)
    return answer


def _measure(aligned: Aligned, judge: WithinNoise) -> tuple[Run, set[str], list[str]]:
    """Measure the noise. Returns a resume, the idle suspects, and the repairs for every trial."""

    def pair(repair: list[str]) -> list[Run]:
        order = aligned.resume("resuming, to measure the noise", repair=repair, **judge.settings)
        runs = aligned.launcher.run_all([order, order])
        for run in runs:
            checks.unbroken(aligned.task.resume, run)
        if not any(run.failed for run in runs):
            judge.measure(*runs)
        return runs

    runs = pair([])
    for run in runs:
        checks.finished(aligned.launcher, aligned.task.resume, run)
    first, second = (run.suspects(Compared) for run in runs)
    varying = [
        each for n, each in first.items() if n in second and each.checksum != second[n].checksum
    ]
    idle = {
        each.name for each in varying if each.carrier is None and each.form in ("number", "text")
    }
    # Different random numbers are no rounding noise, so measure again with the generators put back.
    unused = {each.name for each in varying if each.carrier == "rng" and each.constant}
    drawn = [
        each.name
        for each in varying
        if each.name not in idle | unused and (each.own or each.carrier)
    ]
    if drawn and max(judge.relative.values()) > _ROUNDING:
        pair(drawn)
    if judge.relative["gradients"] > TOO_NOISY and unused:
        pair(drawn := [*drawn, *unused])
    if judge.relative["gradients"] > TOO_NOISY and "batches" not in judge.stable:
        pair([*drawn, BATCH_ORDER])
        order = aligned.resume(
            "resuming on the reference's batches", repair=[BATCH_ORDER], **judge.settings
        )
        fed = aligned.launcher.run(order)
        for rank, events in runs[0].by_rank(Compared).items():
            fed.add(rank, events[0])
        return fed, idle, [BATCH_ORDER]
    return runs[0], idle, []


def _why_unknown(proof: Proof, judge: WithinNoise, found: Divergence | None) -> str:
    suspects, level = proof.suspects, judge.relative["gradients"]
    if proof.always:
        return (
            "Two resumes of one checkpoint get different batches, even with every generator put "
            "back, so the data's position cannot be checked. Something draws fresh entropy, such "
            "as default_rng() in a data set; give it a seed, or pass --seed."
        )
    if found:
        unsure = (
            any(judge.relative.values()) and found.index == 0 and not judge.lasts(proof.resumed)
        )
        return unsure * (
            "The first update after the load differs by a little more than the measured noise, and "
            "no later one does, so it may be one unlucky rounding. Audit again, or pass "
            "--deterministic."
        )
    pairs = zip(judge.reference.updates, proof.resumed.updates, strict=False)
    unseen = suspects.lost or any(ours.batches != theirs.batches for ours, theirs in pairs)
    if level > TOO_NOISY and unseen:
        return (
            f"The gradients of two resumes differ by up to {level:.0%} of their norm, which would "
            "hide a loss of state. Pass --deterministic and --seed, or audit in float32."
        )
    hidden = [n for n in suspects.typed if suspects.by_name[n].carrier in _READ_BY_A_STEP]
    if judge.step_is_noisy and hidden:
        return (
            f"The load does not restore {proof.listed(tuple(hidden))} bit for bit, but the "
            "optimizer's step is too noisy to show whether that matters. Turn off its random "
            "rounding for the audit."
        )
    return ""
