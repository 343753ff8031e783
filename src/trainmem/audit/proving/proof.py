"""Proof by repair: resume again with suspects put back, and see whether the runs agree."""

from dataclasses import dataclass, field, replace
from typing import Any

from trainmem.audit.judging.divergence import OBSERVED, Judge
from trainmem.audit.outcome import Culprit
from trainmem.audit.proving.search import Outcome, Search, Unit, names_of
from trainmem.audit.proving.suspects import Suspects
from trainmem.audit.running import checks
from trainmem.audit.running.alignment import Aligned
from trainmem.audit.running.runs import Run
from trainmem.script.events import Repaired
from trainmem.script.protocol import BATCH_ORDER, Suspect

_CARRIER_OF = {
    "batches": "data",
    "rng": "rng",
    "schedule": "schedule",
    "skipped": "scaler",
    "buffers": "buffers",
    "averages": "average",
}
_SAMPLE = 8  # updates in which a generator must show that the batches depend on it


@dataclass
class Proof:
    aligned: Aligned
    judge: Judge
    suspects: Suspects
    resumed: Run  # with nothing put back
    trials: list[dict[str, Any]]
    always: list[str] = field(default_factory=list)  # put back in every trial, and never blamed
    units: dict[str, Unit] = field(default_factory=dict)  # of the confirmed culprits, by path
    _runs: dict[frozenset[str], Run] = field(default_factory=dict)
    _seen: dict[str, Suspect] = field(default_factory=dict)  # as each was when it was put back

    def culprits(self) -> list[Culprit] | None:
        """None if no repair makes the runs agree."""
        first = self.judge.divergence(self.resumed)
        at_once = first is not None and first.index == 0 and "batches" in first.what
        by_name = self.suspects.by_name
        search = Search(self._attempt, lambda n: by_name[n].parent, self.aligned.launcher.width)
        if (least := search.least(self.suspects.candidates(at_once))) is None:
            return None
        everything = frozenset(names_of(least))
        repaired, found = self._runs.get(everything), []
        for unit in least:
            without = self._runs.get(everything - set(unit), self.resumed)
            carrier = by_name[unit[0]].carrier or self.first_changed(without, repaired)
            found.append(self._culprit(unit, carrier, search.is_needed(unit), repaired))
        hidden = self._behind_fed_batches(everything) if BATCH_ORDER in everything else []
        return found + [self._culprit((name,), "rng", True, None) for name in hidden]

    def _culprit(self, unit: Unit, carrier: str, confirmed: bool, repaired: Run | None) -> Culprit:
        # The values where they were put back, which is before the loop has moved them on.
        seen = repaired.suspects(Repaired) if repaired else {}
        members = [seen.get(n) or self._seen.get(n) or self.suspects.by_name[n] for n in unit]
        stages = [self._seen[name].lost for name in unit if name in self._seen]
        lost = (
            next(filter(None, stages), None) if len({s.stage for s in stages if s}) == 1 else None
        )
        suspect = replace(
            members[0], lost=lost, ranks=sorted({r for m in members for r in m.ranks})
        )
        if len(unit) > 1:
            names = ", ".join(
                each.path.removeprefix(each.parent).lstrip(".") for each in members[:3]
            )
            what = f"{len(unit)} variables, tested as a group: {names}, ..."
            suspect = replace(suspect, path=suspect.parent, what=what)
        if confirmed:
            self.units[suspect.path] = unit
        return self.described(suspect, carrier, confirmed)

    def described(self, suspect: Suspect, carrier: str, confirmed: bool) -> Culprit:
        return Culprit.of(
            suspect,
            carrier,
            confirmed,
            saved_at=self.aligned.saved_at,
            read_at=self.resumed.sync.location,
            in_background=bool(self.aligned.reference.sync.point.trigger),
            world_size=self.resumed.world_size,
        )

    def _attempt(self, sets: list[Unit]) -> list[Outcome]:
        orders = []
        for names in sets:
            new = any(name not in self._seen for name in names if name != BATCH_ORDER)
            settings = {
                "repair": [*names, *self.always],
                "checkpoint": self._files() if new else [],
            }
            purpose = f"resuming with {self.listed(names)} put back"
            decided = self.judge.decided()
            orders.append(self.aligned.resume(purpose, decided, **settings, **self.judge.settings))
        runs = self.aligned.launcher.run_all(orders)
        return [self._outcome(names, run) for names, run in zip(sets, runs, strict=True)]

    def listed(self, names: Unit) -> str:
        paths = [self.suspects.by_name[name].path for name in names]
        return ", ".join(paths[:4]) + f" and {len(paths) - 4} more" * (len(paths) > 4)

    def _files(self) -> list[str]:
        """The audited save's files, with the small ones in which scripts keep their counters."""
        saver = self.aligned.saver
        files = {saver.checkpoint / name for name in (*saver.files, *self.resumed.files)}
        for folder in {file.parent for file in files}:
            suffixes = ("json",) if folder == saver.checkpoint else ("json", "txt", "yaml", "yml")
            files.update(file for suffix in suffixes for file in folder.glob(f"*.{suffix}"))
        return sorted(str(file) for file in files if file.suffix != ".distcp")

    def _outcome(self, names: Unit, run: Run) -> Outcome:
        checks.unbroken(self.aligned.task.resume, run)
        found, repaired = self.judge.divergence(run), run.suspects(Repaired)
        others = [name for event in run.all(Repaired) for name in event.others]
        changed = frozenset({BATCH_ORDER, *repaired, *others} & set(names))
        self._seen = repaired | self._seen
        # Fed batches cannot end a loop of the script's own where the reference's ended.
        fed_on = found is not None and found.what == ("longer",) and BATCH_ORDER in names
        agrees = (found is None or fed_on) and not run.failed
        self._runs[frozenset(names)] = self._runs[changed] = run
        self._runs.pop(frozenset(), None)
        paths = [self.suspects.by_name[name].path for name in names]
        self.trials.append({"repaired": paths, "agrees": agrees})
        return Outcome(agrees, changed)

    def _behind_fed_batches(self, least: frozenset[str]) -> list[str]:
        """Lost generators that the batches depend on. Feeding the batches has made up for them."""
        generators = self.suspects.generators
        lost = [name for name in generators if name not in least and name in self._seen]
        if not (lost := [name for name in lost if not self._agreed_at_first(name)]):
            return []
        base = [*(least - {BATCH_ORDER}), *generators]
        settings = {**self.judge.settings, "ends": False}
        settings["limit"] = min(_SAMPLE, settings.get("limit", len(self.aligned.reference.updates)))
        orders = [
            self.aligned.resume(
                "resuming, to see which generators the batches depend on",
                repair=[name for name in base if name != left_out],
                **settings,
            )
            for left_out in (None, None, *lost)
        ]
        one, two, *rest = (
            [u.batches for u in run.updates] for run in self.aligned.launcher.run_all(orders)
        )
        return [name for name, batches in zip(lost, rest, strict=True) if one == two != batches]

    def _agreed_at_first(self, name: str) -> bool:
        """At the merge line. Then it differs only because other batches were drawn."""
        firsts = (own[0] for run in self._runs.values() for own in run.by_rank(Repaired).values())
        return not any(each.name == name for first in firsts for each in first.suspects)

    def first_changed(self, without: Run, repaired: Run | None = None) -> str:
        """A plain value takes the carrier that it first changes."""
        anyway = self.judge.fields(repaired) if repaired else ["rng"]
        changed = [f for f in self.judge.fields(without) if f in OBSERVED or f not in anyway]
        return _CARRIER_OF.get(changed[0], "other") if changed else "other"

    def unconfirmed(self) -> list[Culprit]:
        lost = [self.suspects.by_name[name] for name in self.suspects.lost]
        # Which counter does what is unknown, unless there is nothing else to blame.
        alone = sum(not each.carrier for each in lost) == 1 and not self.suspects.typed
        plain = self.first_changed(self.resumed) if alone else "other"
        return [self.described(each, each.carrier or plain, False) for each in lost]

    def without_effect(self) -> list[Culprit]:
        """What was not restored, apart from the confirmed culprits."""
        blamed = names_of(self.units.values())
        names = [n for n in (*self.suspects.typed, *self.suspects.restarted) if n not in blamed]
        found = (self.suspects.by_name[name] for name in names)
        return [self.described(each, each.carrier or "other", False) for each in found]
