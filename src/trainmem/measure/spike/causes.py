"""The words for each cause of a spike: what was seen, and which rerun proves it."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from trainmem.measure.spike.names import HOLD, ODD
from trainmem.report.page import Finding
from trainmem.report.text import first_few, listed, sentences

Facts = Mapping[str, Any]
_QUESTION = "What caused it?"


def figure(value: float | None) -> str:
    return f"{value:.3g}" if value is not None and math.isfinite(value) else "not finite"


def at_line(line: str | None) -> str:
    return f" at {line}" if line else ""


def cause_finding(about: Facts, original: pd.DataFrame, ranks: int) -> Finding:
    if about["cause"] == "batches":
        return _batches(about, original, ranks)
    reasons = [f"{cause} ({why})" for cause, why in about["ruled_out"].items()]
    ruled_out = f"Ruled out: {'; '.join(reasons)}." if reasons else ""
    if about["cause"] not in _WORDS or not about["facts"]:
        earlier = "It may have begun before the first update; try an earlier start."
        return Finding(_QUESTION, "No cause was proved.", sentences(ruled_out, earlier))
    answer, detail = _WORDS[about["cause"]](about["facts"])
    # A lower rate hides most causes, so this one rests on the others' being ruled out.
    if about["cause"] == "instability":
        detail = sentences(detail, ruled_out)
    return Finding(_QUESTION, answer, detail)


def _mode(facts: Facts) -> tuple[str, str]:
    who = f"The module {facts['module']}" if facts["module"] else "The model"
    mode = "training" if facts["to_training"] else "eval"
    answer = f"{who} goes into {mode} mode before update {facts['update']}{at_line(facts['line'])}."
    earlier = (
        f"It had been training in eval mode since {facts['eval_line'] or 'an earlier update'}."
    )
    proof = "With the mode held there is no jump."
    return answer, sentences(earlier if facts["to_training"] else "", proof)


def _reset(facts: Facts) -> tuple[str, str]:
    what = "resets its optimizer's state" if facts["of"] == "optimizer" else "overwrites weights"
    answer = f"The script {what} before update {facts['update']}{at_line(facts['line'])}."
    return answer, "With that state kept there is no spike."


def _data(facts: Facts) -> tuple[str, str]:
    detail = (
        f"The model from before has a loss of {figure(facts['after'])} on the later batches, and "
        f"of {figure(facts['before'])} on the earlier. Shuffled together, they give no jump."
    )
    return f"The data change at update {facts['update']}, and stay changed.", detail


def _second_moment(facts: Facts) -> tuple[str, str]:
    detail = sentences(
        f"There, √mean(g²/v) rises from {facts['usual']:.2g} to {facts['ratio']:.2g} by update "
        f"{facts['update']}, so the steps grow with the gradient.",
        "The spike also comes with other batches." if facts["with_any_batch"] else "",
        f"With {' or '.join(facts['cures'])} there is none.",
    )
    return f"The second moment is too small for the gradient of {facts['layer']}.", detail


def _rate(facts: Facts) -> tuple[str, str]:
    how = "jumped" if facts.get("is_jump") else "has risen too far"
    cure = f"Held at {facts['before']:.3g}" if facts["cure"] == HOLD else f"With {facts['cure']}"
    detail = (
        f"It went from {facts['before']:.3g} to {facts['after']:.3g} "
        f"{'at' if facts.get('is_jump') else 'by'} update {facts['update']}. "
        f"{cure}, there is no spike."
    )
    return f"The learning rate {how}, and no batch is at fault.", detail


def _instability(facts: Facts) -> tuple[str, str]:
    detail = f"With {facts['cure']} there is no spike."
    return f"Training is not stable at a rate of {figure(facts['after'])}.", detail


_WORDS = {
    "mode": _mode,
    "state reset": _reset,
    "data": _data,
    "second moment": _second_moment,
    "rate": _rate,
    "instability": _instability,
}


def _batches(about: Facts, original: pd.DataFrame, ranks: int) -> Finding:
    numbers = [str(culprit["update"]) for culprit in about["culprits"]]
    several = len(numbers) > 1
    answer = f"The {'batches of updates' if several else 'batch of update'} {listed(numbers)}."
    lines = [f"Without {'them' if several else 'it'} there is no spike."]
    calm = original.loc[: about["onset"] - 1]
    for culprit in about["culprits"]:
        update = culprit["update"]
        loss, norm = (
            f"{figure(original.loc[update, column])} (as a rule {calm[column].median():.3g})"
            for column in ("loss", "gradient_norm")
        )
        figures = f"At update {update} the loss is {loss}, and the gradient's norm {norm}."
        lines.append(
            sentences(figures, _rows(culprit.get("rows")), _tensor(culprit["data"], ranks))
        )
    return Finding(_QUESTION, answer, "\n".join(lines))


def _rows(bad: Facts | None) -> str:
    if not bad:
        return ""
    rows = bad["rows"]
    which = f": {first_few(rows, 8)}, counted from 0" if len(rows) <= bad["of"] / 2 else ""
    return f"The loss stands out in {len(rows)} of its {bad['of']} rows{which}."


def _tensor(data: list[Facts], ranks: int) -> str:
    if not data:
        return ""
    first = data[0]
    rank = f" on rank {first['rank']}" if ranks > 1 else ""
    if first["unusual"] <= ODD:
        return "Its tensors look like the others, so check its labels."
    values = ", ".join(
        "nan" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
        for value in first["begins"]
    )
    kind = " ".join(filter(None, ["×".join(map(str, first["shape"])), first["dtype"]]))
    row = f"Row {first['row']}" if len(first["shape"]) > 1 else "It"
    return (
        f"Its {kind} tensor{rank} stands out ({first['statistic']} {figure(first['value'])}, as a "
        f"rule {first['usual']:.3g}). {row} begins {values}."
    )
