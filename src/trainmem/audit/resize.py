"""Judge a resume on another layout: other ranks, another micro-batch, or other workers."""

from collections.abc import Iterator
from dataclasses import replace

from trainmem.audit.alignment import Aligned
from trainmem.audit.judging import layout
from trainmem.audit.judging.layout import Missing, Rows
from trainmem.audit.outcome import Culprit, Resize
from trainmem.audit.result import Audit
from trainmem.audit.wording.advice import Circumstances, culprit_of
from trainmem.launch import failures
from trainmem.launch.events import Compared, GlobalStep, Whole
from trainmem.launch.runs import Run
from trainmem.report.text import counted, first_few, ranks_text

_FIXES = {
    "state": "Save it as whole tensors, or with torch.distributed.checkpoint, and load it on every "
    "rank of the new layout.",
    "data": "Save the position as a count of rows over all ranks, and work out each rank's share "
    "from it after the load.",
    "batch": "Take the micro-batch and the accumulation both from the new command, so that their "
    "product with the number of ranks stays the same.",
    "schedule": "Step the scheduler once for each update, whatever the number of ranks, and give "
    "it its length in updates.",
    "rng": "When the layout changes, seed each rank anew from the step and its rank.",
}


def judge_resize(aligned: Aligned, resumed: Run, offset: int) -> Audit:
    reference = aligned.reference
    saved_after = offset + reference.sync.point.update
    rows = layout.compare_rows(reference, resumed)
    missing = layout.missing_state(reference, resumed)
    schedule = list(_of_the_schedule(reference, resumed, saved_after))
    # A scheduler's count may follow the layout, so it is judged by the rates that it gives.
    lost = [each for each in missing if each.carrier != "schedule"]
    seen = [*_of_the_data(rows, saved_after), *schedule, *_of_the_generators(reference, resumed)]
    is_confirmed = bool(lost) and not seen and _is_confirmed(aligned, lost)
    culprits = [*(_of_the_state(each, is_confirmed) for each in lost), *seen]
    culprits = [
        replace(each, ranks=each.ranks or list(range(resumed.world_size))) for each in culprits
    ]
    culprits = culprits or _restarted(aligned, resumed)
    reason = "" if culprits else _doubt(reference, resumed, rows, missing)
    return Audit(
        verdict="diverged",
        saved_after=saved_after,
        files=resumed.files,
        compared=min(len(reference.updates), len(resumed.updates)),
        world_size=resumed.world_size,
        culprits=culprits,
        restored="no" if culprits else "unknown" if reason else "yes",
        reason=reason,
        first_step=saved_after + 1,
        resize=Resize(
            [reference.world_size, resumed.world_size],
            list(rows.passes),
            list(rows.sizes),
            rows.repeated if rows.comparable else None,
            rows.skipped if rows.comparable else None,
            layout.update_gap(reference, resumed),
        ),
    )


def _seen(carrier: str, path: str, what: str, explanation: str, fix: str) -> Culprit:
    return Culprit(
        carrier, path, False, what, "", "", "", fix=_FIXES[fix], explanation=explanation, seen=True
    )


def _of_the_state(missing: Missing, is_confirmed: bool) -> Culprit:
    names = (key._replace(owner="").path for key in missing.keys)
    what = first_few(filter(None, names), 3) or "its values"
    explanation = "Put together from all ranks, it is not what it was at the save."
    culprit = _seen(missing.carrier, missing.owner, what, explanation, "state")
    return replace(culprit, ranks=missing.ranks, confirmed=is_confirmed)


def _is_confirmed(aligned: Aligned, lost: list[Missing]) -> bool:
    """With rank 0's values put back, is the first update right? That takes unsharded state."""
    reference = aligned.reference
    if not aligned.launcher.options.repair or reference.all(Whole)[0].is_shared:
        return False
    plan = aligned.repair_plan(f"{each.carrier}:{each.owner}" for each in lost)
    purpose = f"resuming with {first_few((each.owner for each in lost), 4)} put back"
    run = aligned.launcher.run(
        aligned.resume(purpose, plan, lambda run: run.on_all_ranks(GlobalStep))
    )
    failures.unbroken(aligned.task.resume, run)
    if not run.on_all_ranks(GlobalStep) or run.all(Whole)[0].is_shared:
        return False
    gap = layout.update_gap(reference, run)
    is_whole = all(each.carrier == "schedule" for each in layout.missing_state(reference, run))
    return is_whole and gap is not None and gap <= layout.SAME_UPDATE


def _of_the_data(rows: Rows, saved_after: int) -> Iterator[Culprit]:
    counts = f"{counted(rows.repeated, 'row')} are repeated, and {rows.skipped:,} skipped."
    if rows.sizes[0] != rows.sizes[1] and (rows.comparable or min(rows.sizes) > 1):
        explanation = f"It has {rows.sizes[1]} rows, and had {rows.sizes[0]}."
        explanation += f" In the compared updates {counts}" if rows.comparable else ""
        yield _seen("data", "the global batch", "its size", explanation, "batch")
    elif rows.comparable and rows.first is not None:
        explanation = (
            f"The global batches differ from update {saved_after + rows.first + 1}: {counts}"
        )
        yield _seen(
            "data", "the position in the data", "the rows of each global batch", explanation, "data"
        )


def _of_the_schedule(reference: Run, resumed: Run, saved_after: int) -> Iterator[Culprit]:
    expected, made = len(reference.updates), len(resumed.updates)
    if other := layout.first_other_rate(reference, resumed):
        index, right, rate = other
        explanation = (
            f"At update {saved_after + index + 1} it is {rate:.6g}, and should be {right:.6g}."
        )
        yield _seen("schedule", "the learning rate", "at each update", explanation, "schedule")
    elif made != expected:
        how = f"ends after update {saved_after + made}" if made < expected else "goes on"
        explanation = (
            f"The resume {how}, where the uninterrupted run gets to update "
            f"{saved_after + expected}."
        )
        yield _seen("schedule", "the length of the run", "in updates", explanation, "schedule")


def _of_the_generators(reference: Run, resumed: Run) -> Iterator[Culprit]:
    for name, ranks in layout.ranks_that_draw_alike(reference, resumed).items():
        explanation = (
            f"Each rank drew its own numbers before, and now some of {ranks_text(ranks)} draw "
            "alike."
        )
        yield replace(_seen("rng", name, "a random generator", explanation, "rng"), ranks=ranks)


def _restarted(aligned: Aligned, resumed: Run) -> list[Culprit]:
    """Variables that are back at their start, and that training would read later."""
    around = Circumstances(
        saved_at=aligned.saved_at,
        read_at=resumed.sync.location,
        world_size=resumed.world_size,
        latent=True,
    )
    suspects = resumed.suspects(Compared).values()
    acting = [
        each for each in suspects if each.reach and each.reach.sink != "unknown" and each.users
    ]
    return [culprit_of(suspect, "other", False, around) for suspect in acting]


def _doubt(reference: Run, resumed: Run, rows: Rows, missing: list[Missing]) -> str:
    gap = layout.update_gap(reference, resumed)
    if reference.sync.point.passes or reference.sync.point.within_update:
        return "The save comes in the middle of an update, which has no meaning in another layout."
    if not rows.comparable:
        return (
            "The state and the rates came back, but none of the resume's rows is one of the "
            "uninterrupted run's. Either it reads other data, or the rows are augmented at random; "
            "turn that off for the audit."
        )
    if missing and not reference.ended:
        return (
            f"The state of {missing[0].owner} differs after the load, though the compared rates "
            "agree; audit without --steps to compare them to the end."
        )
    if gap is not None and gap > layout.SAME_UPDATE:
        return (
            f"The state, the rates and the rows agree, but the first update differs by {gap:.0%} "
            "of its length. Check that the loss is averaged over the global batch in both layouts, "
            "and that each shard went to its place."
        )
    return ""
