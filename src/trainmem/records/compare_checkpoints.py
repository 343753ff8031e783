"""Two checkpoints, value by value, in little memory."""

import math
from itertools import takewhile
from pathlib import Path
from typing import Any

from trainmem.checkpoints.contents import Contents, read_checkpoint
from trainmem.records.result import Diff, Difference
from trainmem.report.page import Finding
from trainmem.state.carriers import CARRIERS, WIRING
from trainmem.state.compare import ABSENT, difference, distance

_ORDER = (*CARRIERS[:-1], WIRING, "other")


def compare_checkpoints(a: Path, b: Path, allow_pickle: bool) -> Diff:
    (ours, our_notes), (theirs, their_notes) = (read_checkpoint(p, allow_pickle) for p in (a, b))
    ours, theirs = _named_alike(ours, theirs)
    carriers = {path: carrier for path, (carrier, _) in (theirs | ours).items()}
    found = (_difference(carrier, path, ours, theirs) for path, carrier in carriers.items())
    differences = sorted(filter(None, found), key=lambda each: _ORDER.index(each.carrier))
    held = [carrier for carrier in _ORDER if carrier in carriers.values()]
    return Diff(
        "checkpoints",
        str(a),
        str(b),
        _finding(differences, held, _strangers(ours, theirs)),
        differences,
        absent=[carrier for carrier in CARRIERS[:-1] if carrier not in held],
        carriers=[_sizes(carrier, carriers, differences) for carrier in held],
        notes=list(dict.fromkeys(our_notes + their_notes)),
    )


def _model_paths(contents: Contents) -> list[str]:
    return [path for path, (carrier, _) in contents.items() if carrier in ("weights", "buffers")]


def _strangers(ours: Contents, theirs: Contents) -> bool:
    first, second = _model_paths(ours), _model_paths(theirs)
    return bool(first and second) and set(first).isdisjoint(second)


def _named_alike(ours: Contents, theirs: Contents) -> tuple[Contents, Contents]:
    """DataParallel, torch.compile and an outer dict each put a prefix on a model's names."""
    if not _strangers(ours, theirs):
        return ours, theirs
    (our_prefix, our_paths), (their_prefix, their_paths) = _unwrapped(ours), _unwrapped(theirs)
    if our_paths.keys() != their_paths.keys():
        return ours, theirs
    renamed = {path: our_paths[name] for name, path in their_paths.items()}
    theirs = {renamed.get(path, path): held for path, held in theirs.items()}
    # The prefix stays a difference, since loading one file as the other would miss every key.
    row = "(prefix of the weights' names)"
    return ours | {row: ("other", our_prefix)}, theirs | {row: ("other", their_prefix)}


def _unwrapped(contents: Contents) -> tuple[str, dict[str, str]]:
    """The prefix that all of the model's paths share, and those paths by what follows it."""
    paths = _model_paths(contents)
    levels = zip(*(path.split(".")[:-1] for path in paths), strict=False)
    prefix = "".join(f"{same[0]}." for same in takewhile(lambda at: len(set(at)) == 1, levels))
    return prefix, {path.removeprefix(prefix): path for path in paths}


def _difference(carrier: str, path: str, ours: Contents, theirs: Contents) -> Difference | None:
    first, second = (side[path][1] if path in side else ABSENT for side in (ours, theirs))
    if (found := difference(first, second)) is None:
        return None
    if carrier == "rng" and found.kind != "absent":
        return Difference(carrier, path, "one state", "another")
    return Difference(carrier, path, found.a, found.b, found.element, distance(first, second))


def _sizes(carrier: str, carriers: dict[str, str], differences: list[Difference]) -> dict[str, Any]:
    distances = [each.distance for each in differences if each.carrier == carrier]
    # A sum over some of the values would understate it, and counters have no common unit.
    summable = carrier in ("weights", "buffers", "gradients", "optimizer", "average")
    known = [distance for distance in distances if distance is not None]
    return {
        "carrier": carrier,
        "values": list(carriers.values()).count(carrier),
        "differing": len(distances),
        "distance": math.hypot(*known) if summable and len(known) == len(distances) else None,
    }


def _finding(differences: list[Difference], held: list[str], strangers: bool) -> Finding:
    differing = list(dict.fromkeys(each.carrier for each in differences))
    question, names = "Are the checkpoints equal?", ", ".join(differing)
    if strangers:
        return Finding(
            question,
            "No: no weight has the same name in both.",
            "So the weights' values were not compared. These may be different models.",
        )
    if not differing:
        return Finding(question, "Yes, bit for bit, in all that they hold.")
    if "weights" in differing or "weights" not in held:
        return Finding(question, f"No: they differ in {names}.")
    if differing == ["other"]:
        return Finding(
            question,
            "No, but only in values of no known carrier.",
            "The weights are equal. Whether the rest matters depends on how the script uses it.",
        )
    return Finding(
        question,
        "No: these will not continue alike.",
        f"The weights are equal, but they differ in {names}.",
    )
