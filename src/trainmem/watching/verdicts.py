"""Join the ranks' verdicts on one start, and word them. This imports no torch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from trainmem.report.text import first_few, ranks_text
from trainmem.state.carriers import ORDER
from trainmem.watching.store import Verdict

_MOST_LINES = 5


@dataclass(frozen=True)
class Outcome:
    start: int
    verdicts: Mapping[int, Verdict]  # by rank

    @property
    def ranks(self) -> int:
        return max(verdict.ranks for verdict in self.verdicts.values())

    @property
    def step(self) -> int | None:
        """After which the loaded save was made."""
        return next((each.save.step for each in self.verdicts.values() if each.save), None)

    @property
    def is_resume(self) -> bool:
        return self.step is not None or any(each.has_moments for each in self.verdicts.values())

    @property
    def lost(self) -> list[dict[str, Any]]:
        ranks: dict[tuple[str, str], list[int]] = {}
        for rank, verdict in sorted(self.verdicts.items()):
            is_elsewhere = self.step is not None and (
                not verdict.save or verdict.save.step != self.step
            )
            for place in [("weights", "another save's, or none")] if is_elsewhere else verdict.lost:
                ranks.setdefault(place, []).append(rank)
        places = sorted(ranks, key=lambda place: ORDER.index(place[0]))
        return [{"carrier": place[0], "path": place[1], "ranks": ranks[place]} for place in places]

    @property
    def not_compared(self) -> list[str]:
        if self.step is None:
            return ["anything, since the record has no fingerprint of the save that was loaded"]
        reasons = _distinct(verdict.open for verdict in self.verdicts.values())
        if silent := sorted(set(range(self.ranks)) - self.verdicts.keys()):
            reasons.append(f"{ranks_text(silent)}, whose verdict is not in this folder")
        return reasons

    @property
    def restored(self) -> str:
        return "no" if self.lost else "unknown" if self.not_compared else "yes"

    @property
    def later(self) -> int | None:
        return max((each.later for each in self.verdicts.values() if each.later), default=None)

    @property
    def apart(self) -> list[str]:
        return _distinct(verdict.apart for verdict in self.verdicts.values())

    def to_dict(self) -> dict[str, Any]:
        return {
            "start": self.start,
            "step": self.step,
            "ranks": self.ranks,
            "restored": self.restored,
            "lost": self.lost,
            "not_compared": self.not_compared,
            "plain_values": self.apart,
            "later_save": self.later,
        }

    def lines(self) -> list[str]:
        if not self.is_resume:
            return ["This run starts over: it matches none of the saves in its record."]
        origin = (
            "Resumed" if self.step is None else f"Resumed from the save after update {self.step}"
        )
        where = f" on all {self.ranks} ranks" if self.ranks > 1 else ""
        answers = {
            "yes": f"all state came back{where}.",
            "no": "state was LOST.",
            "unknown": "cannot tell whether all state came back.",
        }
        lines = [f"{origin}: {answers[self.restored]}", *self._losses()]
        lines += [f"Not compared: {reason}." for reason in self.not_compared[:2]]
        if self.later:
            lines.append(f"A later save, after update {self.later}, was written and not loaded.")
        if self.apart:
            lines.append(
                f"These plain values differ, as timers and meters may: {first_few(self.apart, 5)}."
            )
        if self.restored != "yes":
            lines.append(
                "`trainmem audit` on a short run proves the causes, and names their lines."
            )
        return lines

    def _losses(self) -> list[str]:
        paths: dict[tuple[str, str], list[str]] = {}
        for loss in self.lost:
            where = f" on {ranks_text(loss['ranks'], self.ranks)}" if self.ranks > 1 else ""
            paths.setdefault((loss["carrier"], where), []).append(loss["path"])
        lines = [
            f"Lost{where}: {carrier}, in {first_few(some, 3)}."
            for (carrier, where), some in paths.items()
        ]
        more = len(lines) - _MOST_LINES
        return [*lines[:_MOST_LINES], f"The report has {more} more."] if more > 0 else lines


def _distinct(lists: Iterable[list[str]]) -> list[str]:
    return list(dict.fromkeys(item for items in lists for item in items))
