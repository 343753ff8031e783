"""What a loop does between its save and its next round. A resume begins after all that."""

import ast
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from types import FrameType

from trainmem.observe.discovery.frames import function_of, is_local, module_of, stack
from trainmem.observe.discovery.live import Live
from trainmem.observe.flow import source, statements
from trainmem.observe.flow.following import Mark, follow
from trainmem.observe.flow.prospects import label_of, mark_of_an_object
from trainmem.observe.flow.source import Body
from trainmem.observe.flow.trace import Trace
from trainmem.observe.tracking.lines import Lines
from trainmem.state.carriers import Key

Loop = ast.For | ast.While
_LEAVES = (ast.Return, ast.Break, ast.Raise)


@dataclass
class Skipped:
    """What those statements may change."""

    changed: set[Key] = field(default_factory=set)
    drawn: set[Key] = field(default_factory=set)  # generators
    counter: Key | None = None  # of the loop itself, if that goes through a range


def skipped_after(
    live: Live,
    saving: Lines,
    keys: Iterable[Key],
    generators: Collection[Key],
    *,
    ends_epoch: bool,
    seconds: float,
) -> Skipped:
    """`saving` are the lines that ran at the save. Call it in an update. It may raise.

    With `ends_epoch` the save followed a loader's last batch, so the loop around its own counts.
    """
    parts, loops = _rest_of_the_round(saving, 2 if ends_epoch else 1)
    if not loops:
        return Skipped()
    marks = {key: mark for key in keys if (mark := _mark(live, key))}
    drawn: set[int] = set()

    def read(trace: Trace) -> None:
        trace.begins_at = next(iter(saving.values()))
        for frame, statement in parts:
            statements.read_statements(trace, frame, [statement])
            trace.begins_at = None
        drawn.update(trace.drawn)

    distinct = {mark.label: mark for mark in marks.values()}
    uses = follow(live, list(distinct.values()), [], seconds=seconds, read=read)
    skipped = Skipped()
    for key, mark in marks.items():
        if uses[mark.label].changes or uses[mark.label].stored_at:
            skipped.changed.add(key)
        if _counts_rounds(mark, loops[-1]):
            skipped.changed.add(key)
            skipped.counter = key
    for key in generators:
        generator = mark_of_an_object(live, key, has_moved=True)
        if generator and not drawn.isdisjoint(map(id, generator.objects)):
            skipped.drawn.add(key)
    return skipped


def _mark(live: Live, key: Key) -> Mark | None:
    if variable := live.variables.get(key.owner):
        # A label would hide a setting's value, and so the path that it chooses.
        return Mark(label_of(key), variable.access_paths, is_labelled=key.carrier == "average")
    if key.owner in live.of_kind("optimizer") and live.of_kind("scheduler"):
        return None  # its rates follow from that
    if key.carrier in ("schedule", "scaler", "average") and key.owner in live.objects:
        return Mark(label_of(key), objects=[live.objects[key.owner]])
    return None


def _counts_rounds(mark: Mark, loop: Loop) -> bool:
    if not (isinstance(loop, ast.For) and source.has_call_of(loop.iter, "range")):
        return False
    name = source.last_name(loop.target)
    return any(len(path) == 2 and path[1][1] == name for path in mark.access_paths)


def _rest_of_the_round(
    saving: Lines, most: int
) -> tuple[list[tuple[FrameType, ast.stmt]], list[Loop]]:
    """From the save on, in each running frame, through so many loops that both save and train."""
    parts: list[tuple[FrameType, ast.stmt]] = []
    rounds: list[tuple[FrameType, ast.stmt]] = []  # as far as they lie in one of those
    loops: list[Loop] = []
    for frame in stack():
        if not is_local(module_of(frame)) or function_of(frame) not in saving:
            continue
        _, saves_at = saving[function_of(frame)]
        # A resume runs a save at the top again. On one line, a framework's loop lies in between.
        if saves_at < frame.f_lineno or (saves_at == frame.f_lineno and not parts):
            break
        for statement, is_around in _way_out(source.body_of(frame.f_code), saves_at):
            if not (is_around and parts):  # the first of all is the one that saves
                parts.append((frame, statement))
            elif isinstance(statement, Loop) and source.block_at(statement, frame.f_lineno):
                loops.append(statement)
                rounds = list(parts)
                if len(loops) == most:
                    return rounds, loops
    return rounds, loops


def _way_out(body: Body, line: int) -> Iterator[tuple[ast.stmt, bool]]:
    """From the inside out: each statement that holds the line, with True, and those after it."""
    index = source.index_at(body, line)
    if index is None:
        return
    if block := source.block_at(body[index], line):
        yield from _way_out(block, line)
    yield body[index], True
    # A job that is told to stop saves and leaves, where the uninterrupted one goes on.
    yield from ((later, False) for later in body[index + 1 :] if not isinstance(later, _LEAVES))
