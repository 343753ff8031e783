"""Lists, plurals and ranks, as every result writes them. This imports nothing of ours."""

from collections.abc import Iterable, Sequence


def counted(count: int, noun: str) -> str:
    """Such as "1 update" or "3,000 updates"."""
    ending = "es" if noun.endswith("batch") else "s"
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}{ending}"


def listed(names: Iterable[str]) -> str:
    """Such as "a, b and c"."""
    *others, last = list(names) or [""]
    return f"{', '.join(others)} and {last}" if others else last


def first_few(names: Iterable[object], most: int) -> str:
    """Such as "a, b and 3 more"."""
    words = [str(name) for name in names]
    shown = ", ".join(words[:most])
    return f"{shown} and {len(words) - most:,} more" if len(words) > most else shown


def sentences(*parts: str) -> str:
    """The parts that are not empty, as one paragraph."""
    return " ".join(part for part in parts if part)


def ranks_text(ranks: Sequence[int], world_size: int | None = None) -> str:
    """As short for 64 ranks as for two. `ranks` are sorted."""
    if len(ranks) == world_size:
        return f"all {world_size} ranks"
    spans: list[list[int]] = []
    for rank in ranks:
        if spans and spans[-1][-1] == rank - 1:
            spans[-1].append(rank)
        else:
            spans.append([rank])
    parts = [f"{s[0]} to {s[-1]}" if len(s) > 2 else ", ".join(map(str, s)) for s in spans]
    shown = ", ".join(parts[:3])
    if len(parts) > 3:
        shown += f" and others ({len(ranks)} in all)"
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}"
