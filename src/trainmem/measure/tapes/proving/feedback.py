"""The second check: does a value that left through `item()` or the like come back into the step?

A second run answers that: its state is changed, and its tapes must stay the same. Without one, the
script's source is read for where each such value goes.
"""

from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainmem.measure.tapes.calls import plain_arguments
from trainmem.measure.tapes.proving.verdict import ReplayVerdict
from trainmem.measure.tapes.recording.cutting import Tape
from trainmem.measure.tapes.recording.holdings import Holdings
from trainmem.measure.tapes.recording.recorder import Escape
from trainmem.measure.tapes.replaying.schedule import Field
from trainmem.observe.compat.fsdp import as_sharded, reshard
from trainmem.observe.discovery.frames import is_local, shown_line
from trainmem.observe.discovery.live import surveyed
from trainmem.observe.flow.following import Mark, follow
from trainmem.observe.flow.source import NoSource
from trainmem.observe.flow.trace import TooLong
from trainmem.observe.frameworks import is_library, only_logs
from trainmem.report.text import first_few
from trainmem.state.checksums import checksum
from trainmem.state.optimizers import FIRST_MOMENTS
from trainmem.state.values import local

UNCHANGED = 3  # first tapes of the second run, which show whether the script repeats at all
_SHRUNK = 0.9  # moves every loss and many predicted classes, and training still goes on
_EXPLICIT = ("item", "tolist", "numpy", "__float__", "__int__", "__array__")


class SignatureEntry(NamedTuple):
    kind: str
    name: str
    line: str
    checksum: str


Signature = list[SignatureEntry]  # of one tape


def change_state(holdings: Holdings) -> None:
    for root in holdings.roots.values():
        reshard(root)
    with torch.no_grad():
        for parameter in holdings.trained.values():
            local(parameter.data).mul_(_SHRUNK)
        for key, value in holdings.read().items():
            if key.carrier == "optimizer" and key.slot in FIRST_MOMENTS and type(value) is Tensor:
                value.mul_(0.5)


def signature(tape: Tape, rates: dict[Field, Any]) -> Signature:
    """All that the tape takes for given. Ask before any number is made to go by position."""
    entries = [SignatureEntry("skip", "", "", str(tape.skipped))]
    for call in (call for call in (*tape.calls, *tape.tail) if call.kind != "mark"):
        given = call.constant.value if call.constant else plain_arguments(call)
        entries.append(SignatureEntry(call.kind, call.name, call.line, checksum(given)))
    step = next((call.line for call in tape.calls if call.kind == "step"), "")
    return [*entries, SignatureEntry("rate", "", step, checksum(list(rates.values())))]


def first_difference(
    plain: Sequence[Signature], changed: Sequence[Signature], ignored: Iterable[str] = ()
) -> tuple[int, SignatureEntry] | None:
    """Which tape it is in, and our side of it. `ignored` are the names of settings."""
    left_out = {("setting", name) for name in (*ignored, *_set_only_later(plain, changed))}
    # The last tape's tail is cut short, and the two runs may end at different ones.
    for index, pair in enumerate(zip(plain[:-1], changed[:-1], strict=False)):
        first, second = ([e for e in entries if e[:2] not in left_out] for entries in pair)
        if first[0] != second[0] and index >= UNCHANGED:
            return None  # a scaler skipped in one run only, which may shift the schedule
        for entry, other in zip(first, second, strict=False):
            if entry != other:
                return index, entry
    return None


def _set_only_later(plain: Sequence[Signature], changed: Sequence[Signature]) -> set[str]:
    """A longer recording also sets, always alike, what the script first changes after these."""
    values: dict[str, set[str]] = {}
    for entry in (entry for tape in plain[: len(changed) - 1] for entry in tape):
        if entry.kind == "setting":
            values.setdefault(entry.name, set()).add(entry.checksum)
    in_both = {entry.name for tape in changed for entry in tape if entry.kind == "setting"}
    return {name for name, seen in values.items() if len(seen) == 1} - in_both


def what_differs(entry: SignatureEntry) -> str:
    what = {"rate": "the learning rate", "data": "the data", "setting": f"`{entry.name}`"}
    return what.get(entry.kind, "the call or a number in it")


def came_back(entry: SignatureEntry, update: int, suspects: Sequence[str]) -> ReplayVerdict:
    through = f" It may have left at {first_few(suspects, 3)}." if suspects else ""
    return ReplayVerdict(
        "no",
        f"After a change of state, {what_differs(entry)} at "
        f"{entry.line} was different in update {update}. So a value leaves the model, as through "
        f"item(), and comes back, which a replay cannot follow.{through} Keep it as a tensor "
        "inside the model, or turn that feature off for the measurement.",
        entry.line,
    )


def of_the_script(escapes: Iterable[Escape]) -> list[Escape]:
    """The frameworks and the loggers take values only to show them, or to skip what is NaN."""
    return [
        escape for escape in escapes if not (is_library(escape.module) or only_logs(escape.module))
    ]


def users_own(escapes: Iterable[Escape]) -> set[str]:
    return {shown_line(escape.file, escape.number) for escape in escapes if is_local(escape.module)}


def may_come_back(escapes: Sequence[Escape], outermost: FrameType | None) -> list[str]:
    """The lines of those that the source does not show to stay out of training.

    Call it while the training loop is running. No frame around `outermost` is read.
    """
    labels = {escape: shown_line(escape.file, escape.number) for escape in escapes}
    readable = [escape for escape in escapes if is_local(escape.module)]
    cleared = _cleared(readable, labels, outermost) if readable else set()
    return list(dict.fromkeys(label for label in labels.values() if label not in cleared))


def _cleared(
    escapes: list[Escape], labels: dict[Escape, str], outermost: FrameType | None
) -> set[str]:
    with as_sharded():
        live = surveyed()
    variables = [path for entry in live.variables.values() for path in entry.access_paths]
    moving = [path for path in variables if not isinstance(live.scope.get(path), str | bool | None)]
    marks = [
        Mark(
            labels[escape], line=(escape.file, escape.number), by_calls=escape.function in _EXPLICIT
        )
        # Of two marks on one line the later one holds, and that should be the wider one.
        for escape in sorted(escapes, key=lambda escape: escape.function not in _EXPLICIT)
    ]
    try:
        by_label = follow(live, marks, moving, outermost=outermost)
    except (NoSource, TooLong):
        return set()
    return {
        label
        for label, uses in by_label.items()
        if uses.is_met and uses.sinks.keys() <= {"save", "length"}
    }
