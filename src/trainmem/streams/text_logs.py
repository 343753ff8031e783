"""What a script printed: lines of names and numbers, such as `iter 10: loss 2.31, time 20ms`.

A number belongs to the words just before it. There is no other rule, and none for any framework.
"""

import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
import pyarrow as pa

from trainmem.errors import InputError
from trainmem.report.text import first_few
from trainmem.streams.resumes import REPLACED, standing
from trainmem.streams.roles import LOSS_NAMES, STEP_NAMES, LogTable, Roles, resolve
from trainmem.streams.text_files import TextFile

_LINES_EXAMINED = 20_000
_LONGEST_LINE = 10_000
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_WORD = r"[^\W\d][\w/@.-]*"
_PAIR = re.compile(
    rf"""
    (?<![\w/@.-])(?P<name>{_WORD}(?:\ {_WORD}){{0,5}}?(?:\ \(\w+\))?)
    ["']?(?:\s*[:=]\s*|\s+)["'\[\#]?\s*(?:[\w.]+\()?     # tensor(2.31) holds a number too
    (?P<number>[-+]?(?:(?:\d+(?:,\d+)*(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|(?:nan|inf(?:inity)?)\b))
    (?![-:.]?\d)                                         # a date or a time is no number
    """,
    re.VERBOSE | re.IGNORECASE,
)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")


def pairs_in(line: str) -> dict[str, str]:
    """Each name of a line with its number. If a name comes twice, the first stands."""
    line = _COLOUR.sub(" ", line[:_LONGEST_LINE]).replace("\xa0", " ").replace("\u2212", "-")
    return dict(reversed(_PAIR.findall(line)))


def is_text_log(file: TextFile, asked: Roles) -> bool:
    """Whether the wanted name comes with a number in line after line, or several names do."""
    rows = list(islice(_rows(file), _LINES_EXAMINED))
    names = Counter(name for row in rows for name in row)
    if any(
        names[name] > 1 for wanted in asked.state or LOSS_NAMES for name in _like(wanted, names)
    ):
        return True
    return sum(len(row) > 1 for row in rows) > len(rows) / 2


def read_text_log(file: TextFile, asked: Roles) -> LogTable:
    lines, _ = file.survey()
    first = [row for row in islice(_rows(file), _LINES_EXAMINED) if row]
    counts = Counter(name for row in first for name in reversed(row))
    header = [name for name, _ in counts.most_common()]
    spelled = {role: _spelled(name, header) for role, name in asked.others().items()}
    state = tuple(_spelled(name, header) for name in asked.state)
    roles, _ = resolve(replace(asked, state=state, **spelled), header)
    # The step is the one beside the value: other lines may count evaluations, or name a save.
    beside = Counter(name for row in first if roles.state[0] in row for name in row)
    steps = (name for name, _ in beside.most_common() if name.split()[-1].lower() in STEP_NAMES)
    step = roles.time or next((name for name in steps if name not in roles.state), None)
    if step and not roles.time and 2 * beside[step] <= beside[roles.state[0]]:
        step = None
    roles = replace(roles, unnamed_time=None if roles.time else step)
    needed = list(dict.fromkeys([*roles.state, *filter(None, [step, roles.group])]))
    cells: dict[str, list[str | None]] = {name: [] for name in (*roles.names(), *needed)}
    with_value = 0
    for row in _rows(file):
        with_value += roles.state[0] in row
        if all(name in row for name in needed):
            if step and _THOUSANDS.fullmatch(row[step]):
                row[step] = row[step].replace(",", "")
            for name, column in cells.items():
                column.append(row.get(name))
    table = pa.table({name: pa.array(column, pa.string()) for name, column in cells.items()})
    if not len(table):
        raise InputError(f"No line of {file.path} has all of {first_few(needed, 5)}; name others.")
    left_out = {
        f"without {roles.state[0]!r}": max(0, lines - with_value),
        f"with it, but without {first_few(map(repr, needed[1:]), 3)}": with_value - len(table),
    }
    if step and not roles.group:
        numbers = [float(text.replace(",", ".")) for text in table[step].to_pylist()]
        stands = standing(np.array(numbers), may_be_reordered=False)
        left_out[REPLACED] = int((~stands).sum())
        table = table.filter(stands)
    return replace(LogTable.from_arrow(table, roles, []), left_out=left_out)


def _rows(file: TextFile) -> Iterator[dict[str, str]]:
    # Anything may write to a job's output, so a stray byte costs at most its line.
    with io.TextIOWrapper(file.open(), encoding="utf-8-sig", errors="replace") as text:
        yield from (pairs_in(line) for line in text if not line.isspace())


def _like(wanted: str, names: Counter[str] | list[str]) -> list[str]:
    """That name, or else those that end in it, as `INFO step` does in `step`."""
    wanted = wanted.strip().casefold()
    same = [name for name in names if name.casefold() == wanted]
    return same or [name for name in names if name.casefold().endswith(f" {wanted}")]


def _spelled(wanted: str, header: list[str]) -> str:
    names = [wanted] if wanted in header else _like(wanted, header)
    if len(names) > 1:
        raise InputError(f"{wanted!r} could be any of {first_few(names, 10)}; name one in full.")
    return names[0] if names else wanted
