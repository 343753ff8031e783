"""The verdict on one start of a job: at its first update, and while it repeats earlier ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from trainmem.observe.compat.pytorch import is_computed_precisely
from trainmem.observe.discovery.live import Live, is_zero
from trainmem.records import log
from trainmem.records.rows import Row, read_rows
from trainmem.report.text import first_few
from trainmem.state.optimizers import held_parameters, step_count
from trainmem.watching.judging import Doubt, places_of
from trainmem.watching.loads import LoadNotes
from trainmem.watching.matching import later_save
from trainmem.watching.moments import Moment
from trainmem.watching.overlap import MOST_UPDATES, Overlap
from trainmem.watching.resumes import Examination, has_moments
from trainmem.watching.store import RankStore, RankVerdict, SaveId, SaveNote
from trainmem.watching.telling import Teller

# With another of these, the same state gives other random draws, and so another update.
_BUILD = ("torch", "machine", "gpu")


@dataclass
class Passes:
    """What the backward passes of a first update have shown."""

    is_precise: bool = False
    warm_ups: int = 0  # the first ones, whose gradients were thrown away

    def see(self, loss: Any, optimizers: Sequence[Any], earlier_passes: int) -> None:
        self.is_precise = is_computed_precisely(loss)
        weights = (weight for optimizer in optimizers for weight in held_parameters(optimizer))
        if all(weight.grad is None or is_zero(weight.grad) for weight in weights):
            self.warm_ups = earlier_passes


@dataclass
class ResumedUpdate:
    live: Live
    now: Moment
    load: LoadNotes
    loader: Any  # that feeds training, if one does
    losses: list[Tensor]
    passes: Passes


class StartJudge:
    """A rollback loads a save of its own process, on purpose, so it never ends a strict job."""

    def __init__(self, number: int, ranks: int, teller: Teller, is_rollback: bool) -> None:
        self.verdict = RankVerdict(ranks)
        self._number = number
        self._teller = teller
        self._is_rollback = is_rollback
        self._first_row: Row | None = None
        self._doubts: list[Doubt] = []
        self._overlap: Overlap | None = None  # for as long as the two lives agree bit for bit

    def judge_without_a_save(
        self, optimizer: Any, now: Moment, load: LoadNotes, *, has_saves: bool
    ) -> int | None:
        """Returns the optimizer's own count of steps, if this is a resume all the same."""
        steps = step_count(optimizer)
        has_loaded = load.has_read or bool(load.targets)
        # Some optimizers have state from the start, as Adagrad does, but then no earlier steps.
        self.verdict.has_moments = has_moments(now.entries) and has_loaded and steps != 1
        self.verdict.is_judged = self.verdict.has_moments or has_saves
        return steps if self.verdict.has_moments else None

    def judge(
        self,
        store: RankStore,
        saves: Mapping[SaveId, SaveNote],
        save: SaveId,
        update: ResumedUpdate,
        settings: Mapping[str, Any],
    ) -> Moment | None:
        """Returns the fingerprint that the resume was compared with."""
        verdict = self.verdict
        verdict.save = save
        verdict.later = later_save(saves, save)
        earlier: list[Row] = []
        before = log.read_starts(store.folder).get(save.start, {}).get("settings", {})
        computes_alike = all(
            before[name] == settings.get(name) for name in _BUILD if name in before
        )
        if (
            computes_alike
            and saves[save].ranks == verdict.ranks
            and not (self._is_rollback or save.passes)
        ):
            following = range(save.step + 1, save.step + 1 + MOST_UPDATES)
            earlier = read_rows(store.folder, save.start, following)
        overlap = Overlap(earlier, is_precise=update.passes.is_precise)
        row = self._first_row or Row(save.step + 1, self._number, [], {})
        if update.passes.warm_ups and overlap.agreement(row) != "same":
            trained = update.losses[update.passes.warm_ups :]
            without_warm_ups = replace(row, columns={"loss": sum(map(float, trained))})
            row = row if overlap.agreement(without_warm_ups) == "differs" else without_warm_ups
        examination = Examination(
            store=store,
            saved=saves[save],
            live=update.live,
            now=update.now,
            load=update.load,
            row=row,
            overlap=overlap,
            ranks=verdict.ranks,
            passes=len(update.losses),
            loader=update.loader,
            is_rollback=self._is_rollback,
            computes_alike=computes_alike,
        )
        evidence, self._doubts = examination.findings()
        verdict.lost = list(dict.fromkeys(place for check in evidence for place in check.culprits))
        verdict.open = [check.reason for check in evidence if check.restored == "unknown"]
        verdict.doubtful = list(dict.fromkeys(doubt.path for doubt in self._doubts))
        if verdict.doubtful:
            paths = first_few(verdict.doubtful, 5)
            verdict.open.append(f"the effect of other values in {paths}, which training reads")
        if not verdict.lost and overlap.agreement(row) == "same":
            self._overlap = overlap
        return examination.earlier

    def tell(self, watching: str | None) -> None:
        self._teller.tell(self._number, self.verdict, watching, may_end=not self._is_rollback)

    def see(self, row: Row) -> None:
        """Once rounding has set the two lives apart, it may grow to any size, so the check ends."""
        self._first_row = self._first_row or row
        overlap = self._overlap
        if overlap is None:
            return
        loss = overlap.agreement(row)
        has_parted = loss == "differs" or overlap.has_same_rate(row) is False
        if has_parted or loss == "rounding" or overlap.earlier(row.step) is None:
            self._overlap = None
        if has_parted:
            self.verdict.parted_at = row.step
            self.verdict.lost = list(dict.fromkeys(places_of(self._doubts)))
            if not self._doubts:
                self.verdict.open.append("whatever made it so, such as a worker's state or a clock")
            self._teller.tell_again(self._number, self.verdict, may_end=True)
