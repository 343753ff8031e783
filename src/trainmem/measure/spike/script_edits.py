"""What a recorded script does now and then between its updates, and how to replay without it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from trainmem.measure.spike.courses import Window
from trainmem.measure.tapes.calls import RecordedCall, argument_leaves
from trainmem.measure.tapes.recording.between import RESET
from trainmem.measure.tapes.recording.cutting import Tape
from trainmem.measure.tapes.recording.slots import STATE
from trainmem.state.optimizers import innermost
from trainmem.state.ranks import gathered
from trainmem.state.values import tensors

Edit = Callable[[], AbstractContextManager[None]]


class ScriptEdit(NamedTuple):
    cause: str
    facts: dict[str, Any]  # with "at", the index of the first update that it reaches
    undone: Edit  # to prove the cause
    mended: Edit  # as the script should be


def edits_near(window: Window, near: range) -> Iterator[ScriptEdit]:
    """Those that reach an update with one of these indices first."""
    if not window.replay:
        return
    tapes = [batches[0].tape for batches in window.updates]
    for edit in (_flip(window, tapes, near), *_resets(window, tapes, near)):
        if all(gathered(edit is not None)) and edit:
            yield edit


@contextmanager
def _replaced(functions: Mapping[RecordedCall, Any]) -> Iterator[None]:
    originals = {call: call.function for call in functions}
    try:
        for call, function in functions.items():
            call.function = function
        yield
    finally:
        for call, function in originals.items():
            call.function = function


def _mode_calls(tape: Tape) -> list[RecordedCall]:
    return [call for call in tape.calls if (call.kind, call.name) == ("setting", "training")]


def _modes(call: RecordedCall) -> dict[int, bool]:
    """What it sets, by the id of each module's `vars`."""
    return dict(zip(map(id, call.function.args[0]), call.arguments[0], strict=True))


def _flip(window: Window, tapes: Sequence[Tape], near: range) -> ScriptEdit | None:
    modes = [
        _modes(calls[-1]) if (calls := _mode_calls(tape)) else {} for tape in tapes[: near.stop]
    ]
    at = next((at for at in reversed(near) if at and modes[at] != modes[at - 1]), None)
    if at is None:
        return None
    before = {key: mode for key, mode in modes[at - 1].items() if modes[at].get(key) != mode}
    if not before:
        return None
    calls = [call for tape in tapes for call in _mode_calls(tape)]
    to_training = not next(iter(before.values()))

    def held(mode_of: Callable[[int], bool]) -> Edit:
        fixed = {}
        for call in calls:
            values = [mode_of(key) if key in before else mode for key, mode in _modes(call).items()]
            fixed[call] = partial(_set, call.function, values)
        return partial(_replaced, fixed)

    def line(training: bool) -> str | None:
        flips = [flip for flip in window.replay.flips if flip.after < tapes[at].update]
        return next((flip.line for flip in reversed(flips) if flip.training == training), None)

    model: nn.Module = window.loop.learner.model
    names = [name for name, module in model.named_modules() if id(vars(module)) in before]
    facts = {"at": at, "to_training": to_training, "module": names[0] if names else ""}
    facts |= {"line": line(to_training), "eval_line": line(False)}
    return ScriptEdit("mode", facts, held(before.__getitem__), held(lambda _: True))


def _set(assign: Callable[..., None], modes: Sequence[bool], *recorded: bool) -> None:
    assign(*modes)


def _resets(window: Window, tapes: Sequence[Tape], near: range) -> list[ScriptEdit | None]:
    """First what the script does to its optimizer, and then all that it does to its state."""
    edits = [
        (at, call)
        for at, tape in enumerate(tapes)
        for call in tape.calls + tape.tail
        if _edits(call)
    ]
    counts = Counter(site for _, site in {(at, (call.name, call.location)) for at, call in edits})
    rare = [(at, call) for at, call in edits if counts[call.name, call.location] <= len(tapes) / 3]
    cores = [core for outer in window.loop.learner.optimizers for core in innermost(outer)]
    slots = set(map(id, tensors([getattr(core, "state", None) for core in cores])))
    of_optimizer = [
        (at, call)
        for at, call in rare
        if call.name == RESET or not slots.isdisjoint(map(id, argument_leaves(call.arguments)))
    ]

    def edit(calls: list[tuple[int, RecordedCall]], what: str) -> ScriptEdit | None:
        reaching = [(at + _follows_step(tapes[at], call), call) for at, call in calls]
        reaching = [(at, call) for at, call in reaching if at in near]
        if not reaching:
            return None
        at, first = reaching[0]
        line = first.location and first.location.line
        omitted = partial(_replaced, {call: _nothing for _, call in calls})
        return ScriptEdit("state reset", {"at": at, "line": line, "of": what}, omitted, omitted)

    is_more = len(rare) > len(of_optimizer)
    return [edit(of_optimizer, "optimizer"), edit(rare, "weights") if is_more else None]


def _edits(call: RecordedCall) -> bool:
    return call.name == RESET or (call.kind == "op" and STATE in call.writes)


def _follows_step(tape: Tape, call: RecordedCall) -> bool:
    later = tape.calls[tape.calls.index(call) :] if call in tape.calls else ()
    return not any(other.kind == "step" for other in later)


def _nothing(*args: Any, **kwargs: Any) -> Any:
    """As an operation in place that changes no value."""
    return args[0] if args else None
