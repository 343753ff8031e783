"""How many updates to record: as many as the script, the budget and the disk allow."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainmem.errors import InputError
from trainmem.launch.events import Taped
from trainmem.launch.plans import Question, RecordingPlan
from trainmem.launch.runs import Run
from trainmem.measure.results import folder
from trainmem.measure.tapes import window

_DISK_SHARE = 0.5  # of what is free, that the batches may take


def passes_of(question: Question) -> int | None:
    """How often it is expected to train on its span, if it is a question that goes far."""
    by_part = question.name == "memory-curve" and question.by
    passes = window.PASSES.get("memory-curve by part" if by_part else question.name)
    if passes and question.tries:
        return window.PASSES["what-if"] + len(question.tries)
    return passes


def _begun_with(question: Question) -> dict[str, Any] | None:
    return folder.identity_of(question.folder(question.points[0]))


def continued(question: Question) -> Question:
    """A folder is continued in the way in which it was begun."""
    identity = _begun_with(question)
    begun = (identity or {}).get("window") or {}
    if begun.get("limit") == "budget" and question.budget != begun["budget"]:
        raise InputError(
            f"{question.out} holds a run that went as far as --budget {begun['budget']:g} allowed; "
            "pass that to continue it, or use another folder."
        )
    is_old = identity is not None and "window" not in identity
    goes_far = bool(passes_of(question)) and not is_old
    return replace(question, is_continued=identity is not None, is_old=is_old, goes_far=goes_far)


def wished(question: Question) -> RecordingPlan:
    first, last = question.points[0], question.points[-1]
    most = window.LONGEST_MEMORY if question.by else window.MOST_UPDATES - (last - first)
    usual = most if question.goes_far else None
    updates = question.updates or usual or window.sizes_for(question.name)[0]
    probe = window.probe_size(updates, is_long=question.goes_far)
    is_long = question.goes_far or last > first
    if question.name == "spike":
        updates, is_long = updates + window.PAST_A_SPIKE, True
    return RecordingPlan(first, last - first + updates, probe, is_long, tries=question.tries)


def fitted(
    plan: RecordingPlan, question: Question, changed: Run, scratch: Path
) -> tuple[RecordingPlan, Question]:
    """To what the first run has shown of the script."""
    taped, made = changed.first(Taped), changed.early[-1].step
    least = window.sizes_for(question.name)[1]
    if taped is None or (taped.ended and made - question.points[-1] <= least + 1):
        raise window.too_short(question.points[-1], question.updates or least, made)
    if not plan.is_long:
        # A short question is measured inside the loop, so it has to begin before that ends.
        most = taped.tapes - 1 if taped.ended else None
        fitting = plan.updates if most is None else min(plan.updates, most * 3 // 4)
        updates = question.updates or max(least, fitting)
        if most is not None and most <= updates:
            raise window.too_short(plan.at, updates, made)
        return replace(plan, updates=updates, most=most), replace(question, updates=updates)
    if question.name == "spike":
        affordable = int(question.budget / max(taped.seconds, 1e-6) / window.SPIKE_PASSES)
        least = plan.updates - window.PAST_A_SPIKE
        return replace(plan, updates=max(least, min(plan.updates, affordable))), question
    if question.updates or not question.goes_far:
        return plan, replace(question, limit="asked")
    stored = (_begun_with(question) or {}).get("window")
    limits = (
        {stored["limit"]: stored["updates"]} if stored else _limits(plan, question, taped, scratch)
    )
    limit = min(limits, key=limits.__getitem__)
    return replace(plan, updates=limits[limit]), replace(question, limit=limit)


def _limits(plan: RecordingPlan, question: Question, taped: Taped, scratch: Path) -> dict[str, int]:
    offsets = [point - plan.at for point in question.points]
    affordable = question.budget / max(taped.seconds, 1e-6) / (passes_of(question) or 1)
    room = _DISK_SHARE * shutil.disk_usage(scratch).free / max(1, taped.bytes)
    limits = {
        "most": plan.updates,
        "budget": (affordable + sum(offsets)) / len(offsets),
        "disk": room,
    }
    return {
        name: max(int(count), offsets[-1] + window.LEAST_LONG) for name, count in limits.items()
    }
