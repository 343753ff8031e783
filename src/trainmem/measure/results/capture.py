"""What a result says of the recorded updates that it was measured on."""

from collections.abc import Mapping
from typing import Any

from trainmem.report.page import Finding
from trainmem.report.text import sentences

_ANSWERS = {
    "yes": "Yes.",
    "no": "No, so there is no finding.",
    "unknown": "Cannot tell. What follows holds only if it is.",
}


def faithfulness(capture: Mapping[str, Any]) -> Finding:
    detail = capture["reason"]
    if capture["faithful"] != "no":
        detail += f"\n{_what_was_recorded(capture)}"
    answer = _ANSWERS[capture["faithful"]]
    is_method = capture["faithful"] == "yes"
    return Finding("Is the replay the script's own step?", answer, detail, is_method)


def with_faithfulness(findings: list[Finding], capture: Mapping[str, Any]) -> list[Finding]:
    """A doubt comes first."""
    if capture["faithful"] != "yes":
        return [faithfulness(capture), *findings]
    return [*findings[:-1], faithfulness(capture), *findings[-1:]]


def probe_text(capture: Mapping[str, Any]) -> str:
    if capture.get("probe_from") == "evaluation":
        kept, total = capture["passes"]
        share = f"{kept} of the {total} batches of " if kept < total else ""
        return f"The probe is {share}the script's own validation, at {capture['evaluation']}."
    first, last = capture["probe"]
    some = f"{capture['held_out']} of " if "held_out" in capture else ""
    return (
        f"The probe is the data of {some}updates {first} to {last}, on which no branch trains, "
        "though another epoch may have."
    )


def _what_was_recorded(capture: Mapping[str, Any]) -> str:
    at = capture["at"]
    ranks = ""
    if capture["ranks"] > 1:
        ranks = f"All {capture['ranks']} ranks replayed their own batches."
    return sentences(
        f"Branches start after update {at} and train on updates {at + 1} to "
        f"{at + capture['updates']}.",
        probe_text(capture),
        f"The loss is that at {capture['loss']}, and the predictions are the {capture['outputs']} "
        f"from {capture['predictions']}.",
        ranks,
    )
