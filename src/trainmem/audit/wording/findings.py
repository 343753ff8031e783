"""An audit in words."""

import math
from itertools import groupby

from trainmem.audit.outcome import NOISE, Culprit, Damage, Outcome
from trainmem.report.page import Finding

_ENDINGS = {
    "shorter": "The resumed run also ends earlier than the uninterrupted one.",
    "longer": "The resumed run also goes on after the uninterrupted one has ended.",
}
_NAMES = {"rng": "torch's random generator", "length": "number of updates"}
_IN_WORDS = {
    "optimizer": "the optimizer's state",
    "schedule": "the schedule",
    "scaler": "the loss scaler",
    "average": "the weights' moving average",
    "rng": "a random generator's state",
    "data": "the data's position",
    "wiring": "a link between objects",
    "other": "a value of the script's own",
}
_MOST_IDLE, _MOST_IN_FULL, _MOST_IN_SHORT = 6, 3, 20


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def _updates(count: int) -> str:
    return f"{count} update{'s' * (count != 1)}"


def ranks_text(ranks: list[int], world_size: int) -> str:
    """As short for 64 ranks as for two."""
    if len(ranks) == world_size:
        return f"all {world_size} ranks"
    spans = [
        [rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda p: p[1] - p[0])
    ]
    parts = [
        f"{span[0]} to {span[-1]}" if len(span) > 2 else ", ".join(map(str, span)) for span in spans
    ]
    shown = ", ".join(parts[:3]) + f" and others ({len(ranks)} in all)" * (len(parts) > 3)
    return f"rank{'s' * (len(ranks) > 1)} {shown}"


def _source(audit: Outcome) -> str:
    files = (
        audit.files
        if len(audit.files) <= 3
        else [*audit.files[:2], f"{len(audit.files) - 2} more files"]
    )
    ranks = f" on {audit.world_size} ranks" * (audit.world_size > 1)
    return f"Resumed{ranks} from {_listed(files)}, saved after update {audit.saved_after}"


def _restored(audit: Outcome) -> Finding:
    question = "Was everything restored?"
    if audit.restored == "unknown":
        return Finding(question, "Cannot tell.", audit.reason)
    if audit.restored == "no":
        lost = list(dict.fromkeys(each.carrier for each in audit.culprits if each.confirmed))
        names = _listed([_IN_WORDS.get(name, name) for name in lost])
        answer = f"No. Not restored: {names}." if lost else "No."
        if audit.when == "second resume":
            answer = answer.replace("No.", "At the first resume, but not at the second.")
        beyond = " by more than rounding" * bool(audit.noise)
        detail = (
            f"{_source(audit)}, it differs from the uninterrupted run{beyond} from update "
            f"{audit.lost_at}."
        )
        return Finding(question, answer, detail)
    idle = len(audit.without_effect)
    answer = "Yes, all that mattered in these updates." if idle else "Yes."
    if not audit.noise:
        skipped = f" A scaler skipped {audit.skipped} of them in both runs." * bool(audit.skipped)
        detail = (
            f"{_source(audit)}, it matched the uninterrupted run bit for bit in batches, weights, "
            f"buffers and averages for {_updates(audit.compared)}.{skipped}"
        )
        return Finding(question, answer, " ".join([detail, *audit.checked]))
    level = audit.noise["gradients"]
    measured = f" Two resumes differ by up to {level:.1g} of the gradients' norm." * bool(level)
    detail = (
        f"{_source(audit)}, it matched the uninterrupted run up to rounding in each of "
        f"{_updates(audit.compared)}.{measured}"
    )
    return Finding(question, answer, " ".join([detail, *audit.checked]))


def _verdict(audit: Outcome) -> Finding:
    question = "Does the script resume exactly?"
    what = _listed([_NAMES.get(name, name) for name in audit.differs if name not in _ENDINGS])
    if audit.verdict == "exact":
        return Finding(question, "Yes: exact.")
    if audit.verdict == "nondeterministic":
        return Finding(
            "Does the script repeat bit for bit?",
            "No: it is nondeterministic.",
            f"Two training runs with no resume already differ at update {audit.first_step}, in "
            f"{what}. That is no fault of the checkpoint.",
        )
    if audit.when == "save":
        return Finding(
            question,
            "It does, but saving changes the run: diverged.",
            f"With the effects of the save after update {audit.saved_after} undone, {what} differ "
            f"from update {audit.first_step}. So the result depends on when checkpoints are taken.",
        )
    endings = [text for name, text in _ENDINGS.items() if name in audit.differs]
    how = f"The runs first differ at update {audit.first_step}, in {what}."
    if not what:
        how = f"The runs agree up to update {(audit.first_step or 1) - 1}."
        endings = [text.replace("The resumed run also", "But the resumed run") for text in endings]
    again = audit.when == "second resume"
    return Finding(
        question,
        "Only once: the second resume diverged." if again else "No: diverged.",
        " ".join([how, *endings, *[audit.reason] * (audit.restored == "yes")]).strip(),
    )


def _values(culprit: Culprit) -> str:
    sides = ("uninterrupted", "resumed")
    if culprit.when == "save":
        sides = ("before the save", "after it")
    example = f" of {culprit.example}" if culprit.example not in ("", culprit.path) else ""
    return f"Values{example}: {culprit.reference} ({sides[0]}), {culprit.resumed} ({sides[1]})."


def _effect(culprit: Culprit) -> str:
    if not (impact := culprit.impact):
        return ""
    if culprit.effect == "repeats data":
        return (
            f"Effect: repeats data. {impact['repeated']} of the {impact['batches']} batches after "
            f"the resume repeat ones from before the save, and {impact['skipped']} are skipped. A "
            "lower loss on repeated rows is no gain."
        )
    if "peak" not in impact:
        return f"Effect: {culprit.effect}. {impact['reason']}"
    return (
        f"Effect: {culprit.effect}. With only this lost, the loss changes by {impact['peak']:+.3g} "
        f"at its worst (update {impact['peak_at']}) and by {impact['final']:+.3g} at the end, in a "
        f"moving average of {impact['window']} updates. The tolerance for chance is "
        f"{impact['margin']:.2g}. {impact.get('reason', '')}"
    ).strip()


def _culprit(culprit: Culprit, world_size: int) -> Finding:
    ranks = (
        f", on {ranks_text(culprit.ranks, world_size)}" if world_size > 1 and culprit.ranks else ""
    )
    stage = f": {culprit.stage}" if culprit.stage else ""
    fix = f"{'Fix' if culprit.stage or culprit.carrier == 'wiring' else 'Usual fix'}: {culprit.fix}"
    lines = ""
    if not culprit.stage and culprit.confirmed and culprit.saved_at and culprit.loaded_at:
        lines = f"The checkpoint is written at {culprit.saved_at} and read at {culprit.loaded_at}."
    sentences = (culprit.explanation, lines, _values(culprit), _effect(culprit), fix)
    return Finding(
        "Cause, confirmed by repair:" if culprit.confirmed else "Suspect, unconfirmed:",
        f"{culprit.carrier}, in {culprit.path} ({culprit.what}){ranks}{stage}.",
        "\n".join(filter(None, sentences)),
    )


def _in_short(suspects: list[Culprit]) -> list[Finding]:
    lines = [
        f"{each.path} ({each.what}): {each.reference} uninterrupted, {each.resumed} resumed."
        for each in suspects[:_MOST_IN_SHORT]
    ]
    lines += ["The JSON lists the rest."] * (len(suspects) > _MOST_IN_SHORT)
    answer = f"{len(suspects)} values differ after the load."
    return [Finding("Suspects, unconfirmed:", answer, "\n".join(lines))] if suspects else []


def _loss(audit: Outcome) -> list[Finding]:
    rows = zip(*(audit.loss or {}).values(), strict=True)
    pairs = [row for row in rows if None not in row]
    if audit.verdict == "exact" or audit.when == "save" or not pairs:
        return []
    _, ours, theirs = (sum(column) / len(pairs) for column in zip(*pairs, strict=True))
    worst, a, b = max(pairs, key=lambda pair: abs(pair[2] - pair[1]))
    priced = any(each.effect for each in audit.culprits) or not any(
        c.confirmed for c in audit.culprits
    )
    return [
        Finding(
            "What is the training loss after the resume?",
            f"{theirs:.4g} on average, against {ours:.4g} uninterrupted.",
            f"They are furthest apart at update {worst}: {b:.4g}, against {a:.4g}."
            + " To learn whether each cause matters, pass --impact." * (not priced),
        )
    ]


def _damage(damage: Damage) -> Finding:
    question = f"How far apart are they at update {damage.curve[-1]['update']}?"
    if damage.weights is None:
        return Finding(question, "Not measured: the models differ in shape.")
    if not math.isfinite(damage.weights):
        return Finding(question, "The weights of a run are no longer finite.")
    if damage.weights == 0:
        answer = "The weights are equal."
    elif damage.in_updates is None:
        answer = f"{damage.weights:.3g} in weights."
    else:
        answer = f"As far as {float(f'{damage.in_updates:.3g}'):,g} ordinary updates."
    sentences = []
    for name, label, size in (
        ("weights", "Weights (L2)", damage.weights),
        ("predictions", f"Predictions on one batch ({damage.metric})", damage.predictions),
    ):
        one = damage.ordinary.get(name)
        beside = f", against {one:.3g} for one update" if one else ""
        if size is not None:
            sentences.append(f"{label}: {size:.3g}{beside}.")
    if damage.predictions is None:
        sentences.append("Predictions were not measured: no one call on one rank gives them.")
    return Finding(question, answer, " ".join(sentences))


def _search(audit: Outcome) -> list[Finding]:
    unproved = [each for each in audit.culprits if not each.confirmed]
    if audit.restored != "no" or (audit.culprits and not unproved) or audit.when == "save":
        return []
    if any(trial["agrees"] for trial in audit.trials):
        detail = (
            "Putting back all that is listed above makes the runs agree. The trials ran out before "
            "each unconfirmed suspect was tested alone; fix the others, and audit again."
        )
        return [Finding("Is the cause known?", "In part.", detail)]
    if not audit.settings.get("repair", True):
        return [
            Finding("Is the cause known?", "Not yet.", "Audit without --no-repair to prove it.")
        ]
    detail = (
        f"No repair made the runs agree ({len(audit.trials)} tried). Some state lies where the "
        "audit cannot reach, or the two commands set up different training."
    )
    return [Finding("Is the cause known?", "No.", detail)]


def _gate(audit: Outcome) -> list[Finding]:
    if not audit.allow or audit.verdict == "exact":
        return []
    question = f"Does it pass with --allow {','.join(audit.allow)}?"
    noisy = audit.verdict == "nondeterministic" or audit.restored == "yes"
    found = [NOISE] * noisy + [each.carrier for each in audit.culprits if each.confirmed]
    lacking = [name for name in dict.fromkeys(found) if name not in audit.allow]
    why = "Only a loss that a repair has confirmed can be allowed."
    if lacking:
        why = f"That would also take {_listed(lacking)} in --allow."
        why += " Noise stands for runs that do not agree bit for bit." * (NOISE in lacking)
    return [Finding(question, "Yes.") if audit.passed else Finding(question, "No.", why)]


def findings(audit: Outcome) -> list[Finding]:
    unproved = [each for each in audit.culprits if not each.confirmed]
    in_short = unproved if len(unproved) > _MOST_IN_FULL else []
    causes = [_culprit(each, audit.world_size) for each in audit.culprits if each not in in_short]
    causes += _in_short(in_short)
    lead = [_restored(audit), *causes, *_search(audit), _verdict(audit)]
    if audit.when == "save":
        lead = [_restored(audit), _verdict(audit), *causes]
    damage = [_damage(audit.damage)] if audit.damage and audit.damage.curve else []
    return [*lead, *_loss(audit), *damage, *_gate(audit)]


def cautions(audit: Outcome) -> list[str]:
    idle = [
        f"{each.path} ({each.what}) is not restored. That changed nothing in "
        f"{_updates(audit.compared)}, but it may later."
        for each in audit.without_effect[:_MOST_IDLE]
    ]
    more = len(audit.without_effect) - _MOST_IDLE
    return [
        *idle,
        *[f"The same holds for {more} more, which the JSON lists."] * (more > 0),
        *audit.notes,
    ]
