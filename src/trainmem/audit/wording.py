"""An audit in words, for the terminal and for the page."""

import math
from typing import Any

import pandas as pd

from trainmem.audit.result import Audit, Culprit, Damage
from trainmem.report.page import Finding, Page, Section, findings_text

_ENDINGS = {
    "shorter": "The resumed run also ends earlier than the reference.",
    "longer": "The resumed run also goes on after the reference has ended.",
}
_NAMES = {"rng": "torch's random generator", "length": "number of updates"}
_WANDB = "wandb was turned off in every run."


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def _updates(count: int) -> str:
    return f"{count} update{'s' * (count != 1)}"


def _verdict(audit: Audit) -> Finding:
    question = "Does the script resume exactly?"
    source = f"{_listed(audit.files[:4])}, saved after update {audit.saved_after}"
    what = _listed([_NAMES.get(name, name) for name in audit.differs if name not in _ENDINGS])
    if audit.verdict == "exact":
        skipped = f" A scaler skipped {audit.skipped} of them in both runs." * bool(audit.skipped)
        detail = (
            f"Resumed from {source}, it matched the uninterrupted run bit for bit in batches, "
            f"weights, buffers and averages for {_updates(audit.compared)}.{skipped}"
        )
        return Finding(question, "Yes: exact.", " ".join([detail, *audit.checked]))
    if audit.verdict == "nondeterministic":
        return Finding(
            question,
            "Cannot tell: it is nondeterministic.",
            f"Two training runs with no resume already differ at update {audit.first_step}, in "
            f"{what}. Seed the script, or pass --seed and --deterministic.",
        )
    if audit.when == "save":
        return Finding(
            question,
            "It does, but saving changes the run: diverged.",
            f"With the effects of the save after update {audit.saved_after} undone, {what} differ "
            f"from update {audit.first_step}. So the result depends on when checkpoints are taken.",
        )
    endings = [text for name, text in _ENDINGS.items() if name in audit.differs]
    how = f"it differs from the uninterrupted run at update {audit.first_step}, in {what}."
    if not what:
        how = f"it agrees with the uninterrupted run up to update {(audit.first_step or 1) - 1}."
        endings = [text.replace("The resumed run also", "But it") for text in endings]
    again = audit.when == "second resume"
    return Finding(
        question,
        "Only once: the second resume diverged." if again else "No: diverged.",
        " ".join([f"Resumed from {source}, {how}", *endings]),
    )


def _values(culprit: Culprit) -> str:
    sides = ("before the save", "after it") if culprit.when == "save" else ("reference", "resumed")
    example = f"{culprit.example}: " if culprit.example else ""
    return f"{example}{culprit.reference} ({sides[0]}), {culprit.resumed} ({sides[1]})."


def _culprit(culprit: Culprit) -> Finding:
    return Finding(
        "Cause, confirmed by repair:" if culprit.confirmed else "Suspect, unconfirmed:",
        f"{culprit.carrier}, in {culprit.path} ({culprit.what}).",
        f"{_values(culprit)} Usual fix: {culprit.fix}",
    )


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
        answer = f"As far as {damage.in_updates:.3g} ordinary updates."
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
        sentences.append("Predictions were not measured: no single module's call gives them.")
    return Finding(question, answer, " ".join(sentences))


def findings(audit: Audit) -> list[Finding]:
    found = [_verdict(audit), *map(_culprit, audit.culprits)]
    searched = audit.damage is not None and audit.when != "save"
    if searched and not any(each.confirmed for each in audit.culprits):
        found.append(
            Finding(
                "Is the cause known?",
                "No.",
                f"No repair made the runs agree ({len(audit.trials)} tried). Some state lies where "
                "the watcher cannot reach, or the two commands set up different training.",
            )
        )
    if audit.damage and audit.damage.curve:
        found.append(_damage(audit.damage))
    return found


def cautions(audit: Audit) -> list[str]:
    idle = [
        f"{each.path} ({each.what}) is not restored. That changed nothing in "
        f"{_updates(audit.compared)}, but it may later."
        for each in audit.without_effect
    ]
    return idle + audit.notes


def text(audit: Audit) -> str:
    return f"{findings_text(findings(audit), cautions(audit))}\n{audit.runs} runs; {_WANDB}"


def page(audit: Audit) -> Page:
    sections = []
    if audit.damage and (figures := _figures(audit.damage, audit.saved_after)):
        sections.append(Section("The damage", figures=figures))
    if audit.trials:
        rows = [
            (", ".join(trial["repaired"]), "agree" if trial["agrees"] else "differ")
            for trial in [{"repaired": ["nothing"], "agrees": False}, *audit.trials]
        ]
        sections.append(
            Section(
                "The proof",
                "Each row is a fresh resume, with this state put back from the reference. A cause "
                "is confirmed if the runs agree with it put back, and differ with it left out.",
                table=pd.DataFrame(rows, columns=["Put back", "The runs"]),
            )
        )
    settings = {name: value for name, value in audit.settings.items() if value is not None}
    settings |= {"runs": audit.runs, "wandb": "turned off in every run"}
    return Page("Audit of a resume", findings(audit), cautions(audit), sections, settings)


def _figures(damage: Damage, saved_after: int) -> list[tuple[Any, str]]:
    from matplotlib.ticker import MaxNLocator

    from trainmem.report.style import FAINT, panel

    figures = []
    for name, unit in (("weights", "L2 distance"), ("predictions", damage.metric)):
        points = [(p["update"], p[name]) for p in damage.curve if p[name] is not None]
        if not any(size and math.isfinite(size) for _, size in points):
            continue
        with panel() as (figure, axes):
            axes.plot(*zip(*points, strict=True), marker="o", label="resumed against reference")
            if one := damage.ordinary.get(name):
                axes.axhline(one, color=FAINT, linestyle="--", label="one ordinary update")
            axes.set(title=name.capitalize(), xlabel="update", ylabel=unit)
            axes.set_xlim(left=saved_after)
            axes.set_ylim(bottom=0)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.legend()
        where = (
            "on the first batch after the save, in eval mode" if name != "weights" else "overall"
        )
        figures.append((figure, f"The distance between the two runs' {name}, {where}."))
    return figures
