"""Compare two checkpoints value by value, in little memory."""

import filecmp
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainmem import privacy
from trainmem.errors import InputError
from trainmem.records.result import Diff, ReportedDifference
from trainmem.report.page import Finding
from trainmem.report.text import first_few
from trainmem.state.carriers import CARRIERS, ORDER
from trainmem.state.checkpoints.contents import Contents, contents_of, helper_paths
from trainmem.state.checkpoints.names import common_prefix, match_names, plain_name
from trainmem.state.checkpoints.on_demand import loaded
from trainmem.state.checkpoints.rank_files import other_ranks
from trainmem.state.checkpoints.reader import Checkpoint, read_checkpoint
from trainmem.state.compare import ABSENT, difference, distance

_QUESTION = "Are the checkpoints equal?"
_RENAMED = "(prefix of the weights' names)"
_MOST_NOTES = 5


def compare_checkpoints(a: Path, b: Path, allow_pickle: bool, tolerance: float) -> Diff:
    first, second = (_opened(path, allow_pickle) for path in (a, b))
    contents_a, helpers_a = _with_other_ranks(first)
    contents_b, helpers_b = _with_other_ranks(second)
    # Earlier releases saved no helpers, which says nothing about the run.
    unpaired = [] if helpers_a and helpers_b else helpers_a + helpers_b
    for path in unpaired:
        contents_a.pop(path, None)
        contents_b.pop(path, None)
    if first.is_distributed or second.is_distributed:  # such a save turns every key into text
        contents_b = _renamed(contents_b, match_names(contents_a, contents_b, _with_keys_as_text))
    contents_a, contents_b = _unwrapped(contents_a, contents_b)
    carriers = {path: carrier for path, (carrier, _) in (contents_b | contents_a).items()}
    compared = [
        _difference(c, path, contents_a, contents_b, tolerance) for path, c in carriers.items()
    ]
    differences = sorted(filter(None, compared), key=lambda reported: ORDER.index(reported.carrier))
    held = [carrier for carrier in ORDER if carrier in carriers.values()]
    sizes = [_sizes(carrier, carriers, differences) for carrier in held]
    unread = list(_unread(first, second))
    differences += [reported for reported, _ in unread if reported]
    notes = [note for _, note in sorted(unread, key=lambda pair: pair[0] is None)]
    if more := notes[_MOST_NOTES:]:
        notes[_MOST_NOTES:] = [f"{len(more)} more files were not read as checkpoints."]
    if unpaired:
        notes.append(f"Only one file holds {first_few(unpaired, 3)}, so that was not compared.")
    return Diff(
        "checkpoints",
        str(a),
        str(b),
        _finding(differences, held, _no_weight_in_common(contents_a, contents_b), tolerance),
        privacy.masked_data(differences),
        absent=[carrier for carrier in CARRIERS[:-1] if carrier not in held],
        carriers=sizes,
        notes=notes,
        tolerance=tolerance,
    )


def _opened(path: Path, allow_pickle: bool) -> Checkpoint:
    checkpoint = read_checkpoint(path, allow_pickle)
    if not path.is_dir() and checkpoint.unread:
        raise InputError(*checkpoint.unread.values())
    if path.is_dir() and all(name.lower().endswith(".json") for name in checkpoint.content):
        reasons = map(checkpoint.unread.get, sorted(checkpoint.damaged | checkpoint.need_pickle))
        raise InputError(
            next(reasons, f"{path} holds no checkpoint file and no record; name one that does.")
        )
    return checkpoint


def _with_other_ranks(checkpoint: Checkpoint) -> tuple[Contents, list[str]]:
    """The contents and the helpers' paths. A path of `save_state` stands for all ranks' files."""
    contents = contents_of(checkpoint)
    helpers = helper_paths(checkpoint)
    for rank, file in other_ranks(checkpoint).items():
        other = _opened(file, allow_pickle=False)
        contents |= {f"rank {rank}: {path}": entry for path, entry in contents_of(other).items()}
        helpers += [f"rank {rank}: {path}" for path in helper_paths(other)]
    return contents, helpers


def _unread(
    first: Checkpoint, second: Checkpoint
) -> Iterator[tuple[ReportedDifference | None, str]]:
    """For each file that was not read, its difference if it has one, and a note."""
    sides = (first, second)
    for name, reason in (second.unread | first.unread).items():
        files = [side.path / name for side in sides]
        a, b = ("not read" if name in side.unread else "read" for side in sides)
        if any(name in side.damaged for side in sides):
            damaged = next(side for side in sides if name in side.damaged)
            a, b = (
                word if f.is_file() else "absent" for word, f in zip((a, b), files, strict=True)
            )
            yield ReportedDifference("other", name, a, b, kind="unread"), damaged.unread[name]
        elif not all(file.is_file() for file in files):
            a, b = ("a file" if file.is_file() else "absent" for file in files)
            yield (
                ReportedDifference("other", name, a, b, kind="absent"),
                f"Only one folder has {name}.",
            )
        elif filecmp.cmp(files[0], files[1], shallow=False):
            yield None, f"{name} was not read as a checkpoint, but has the same bytes in both."
        else:
            pickled = any(name in side.need_pickle for side in sides)
            why = reason if pickled else "Its format is not one that diff reads."
            reported = ReportedDifference("other", name, "some bytes", "other bytes")
            yield reported, f"{name} has other bytes in B than in A. {why}"


def _with_keys_as_text(path: str) -> str:
    return re.sub(r"\[(\d+)\]", r".\1", path)


def _renamed(contents: Contents, matched: dict[str, str]) -> Contents:
    new = {their_path: our_path for our_path, their_path in matched.items()}
    return {new.get(path, path): entry for path, entry in contents.items()}


def _model_paths(contents: Contents) -> list[str]:
    return [path for path, (carrier, _) in contents.items() if carrier in ("weights", "buffers")]


def _no_weight_in_common(contents_a: Contents, contents_b: Contents) -> bool:
    first, second = _model_paths(contents_a), _model_paths(contents_b)
    return bool(first and second) and set(first).isdisjoint(second)


def _unwrapped(contents_a: Contents, contents_b: Contents) -> tuple[Contents, Contents]:
    """Give B the names of A, where wrappers or an outer key make the only difference."""
    matched = match_names(contents_a, contents_b)
    if _no_weight_in_common(contents_a, _renamed(contents_b, matched)):
        inner = [_without_outer_key(_model_paths(side)) for side in (contents_a, contents_b)]
        if inner[0].keys() == inner[1].keys():
            matched |= {path: inner[1][name] for name, path in inner[0].items()}
    example = next((pair for pair in matched.items() if pair[0] != pair[1]), None)
    if example is None:
        return contents_a, contents_b
    # It stays a difference, since loading one file as the other would miss these keys.
    a, b = ({_RENAMED: ("other", name)} for name in example)
    return contents_a | a, _renamed(contents_b, matched) | b


def _without_outer_key(paths: list[str]) -> dict[str, str]:
    prefix = common_prefix(map(plain_name, paths))
    return {plain_name(path).removeprefix(prefix): path for path in paths}


def _difference(
    carrier: str, path: str, contents_a: Contents, contents_b: Contents, tolerance: float
) -> ReportedDifference | None:
    first, second = (
        loaded(side[path][1]) if path in side else ABSENT for side in (contents_a, contents_b)
    )
    is_credential = privacy.is_credential(path.rpartition(".")[2])

    def is_public(text: str) -> bool:
        return not is_credential and privacy.looks_like_a_name(text)

    if (gap := difference(first, second, tolerance, is_public)) is None:
        return None
    if carrier == "rng" and gap.kind == "value":
        return ReportedDifference(carrier, path, "one state", "another")
    size = distance(first, second)
    return ReportedDifference(carrier, path, gap.a, gap.b, gap.element, size, gap.kind)


def _sizes(
    carrier: str, carriers: dict[str, str], differences: list[ReportedDifference]
) -> dict[str, Any]:
    distances = [reported.distance for reported in differences if reported.carrier == carrier]
    # A sum over some of the values would understate it, and counters have no common unit.
    summable = carrier in ("weights", "buffers", "gradients", "optimizer", "average")
    known = [distance for distance in distances if distance is not None]
    return {
        "carrier": carrier,
        "values": list(carriers.values()).count(carrier),
        "differing": len(distances),
        "distance": math.hypot(*known) if summable and len(known) == len(distances) else None,
    }


def _finding(
    differences: list[ReportedDifference], held: list[str], strangers: bool, tolerance: float
) -> Finding:
    differing = list(dict.fromkeys(reported.carrier for reported in differences))
    names = ", ".join(differing)
    equal = f"equal within a relative distance of {tolerance:g}" if tolerance else "equal"
    if damaged := [reported.path for reported in differences if reported.kind == "unread"]:
        return Finding(
            _QUESTION,
            f"Cannot tell: {first_few(damaged, 3)} could not be read.",
            "What such a file holds is missing from the comparison, and may show as absent.",
        )
    if strangers:
        return Finding(
            _QUESTION,
            "No: no weight has the same name in both.",
            "So the weights' values were not compared. These may be different models.",
        )
    if not differing:
        how = equal if tolerance else "bit for bit"
        return Finding(_QUESTION, f"Yes, {how}, in all that they hold.")
    if "weights" in differing or "weights" not in held:
        return Finding(_QUESTION, f"No: they differ in {names}.")
    if differing == ["other"]:
        return Finding(
            _QUESTION,
            "No, but only in values of no known carrier.",
            f"The weights are {equal}. Whether the rest matters depends on how the script uses it.",
        )
    if set(differing) <= {"rng", "other"}:  # a script saves generators that it never draws from
        return Finding(
            _QUESTION,
            f"No: they differ in {names}.",
            f"The weights are {equal}. The runs go on differently if training draws from a "
            "generator that differs.",
        )
    return Finding(
        _QUESTION,
        "No: these will not continue alike.",
        f"The weights are {equal}, but they differ in {names}.",
    )
