"""What one watched run reported, on all of its ranks."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from trainmem.script.events import Joined, StoppedEarly, Synced, Update
from trainmem.script.protocol import CHECKPOINT, Suspect

Event = TypeVar("Event")
_CHECKSUMS = ("batches", "rng", "schedule", "weights", "buffers", "labels")


@dataclass
class Run:
    folder: str
    status: int | None = None  # None if the audit ended it
    hung: bool = False
    failed_rank: int | None = None  # the one on which a failure or a hang began
    output: str = ""
    world_size: int = 1
    files: list[str] = field(default_factory=list)  # written by the audited save, or read
    # The ranks' records joined into one for each update: before the sync point, and after it.
    early: list[Update] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)
    _events: dict[type, dict[int, list[Any]]] = field(default_factory=lambda: defaultdict(dict))

    def add(self, rank: int, event: Any) -> None:
        ranks = self._events[type(event)]
        ranks.setdefault(rank, []).append(event)
        if isinstance(event, Joined):
            self.world_size = max(self.world_size, event.world_size)
        elif isinstance(event, Synced):
            self.files = sorted({*self.files, *event.files})
        elif isinstance(event, Update) and len(ranks) == self.world_size:
            index = len(self.early) + len(self.updates)
            if all(len(own) > index for own in ranks.values()):
                joined = _joined([ranks[each][index] for each in sorted(ranks)])
                (self.updates if joined.synced else self.early).append(joined)

    def by_rank(self, kind: type[Event]) -> dict[int, list[Event]]:
        return dict(sorted(self._events[kind].items()))

    def all(self, kind: type[Event]) -> list[Event]:
        return [event for events in self.by_rank(kind).values() for event in events]

    def first(self, kind: type[Event]) -> Event | None:
        return next((events[0] for events in self.by_rank(kind).values()), None)

    def on_all_ranks(self, kind: type) -> bool:
        return len(self._events[kind]) >= self.world_size

    def suspects(self, kind: type) -> dict[str, Suspect]:
        """Those in the events of this kind, as first described, with the ranks that have each."""
        found: dict[str, Suspect] = {}
        for rank, events in sorted(self._events[kind].items()):
            for suspect in (each for event in events for each in event.suspects):
                known = found.get(suspect.name) or replace(suspect, checksum="")
                if rank not in known.ranks:
                    checksum, ranks = known.checksum + suspect.checksum, [*known.ranks, rank]
                    found[suspect.name] = replace(known, ranks=ranks, checksum=checksum)
        return found

    @property
    def sync(self) -> Synced:
        return self.all(Synced)[0]

    @property
    def checkpoint(self) -> Path:
        return Path(self.folder, CHECKPOINT)

    @property
    def failed(self) -> bool:
        return self.hung or bool(self.status)

    @property
    def ended(self) -> bool:
        """By itself, and not because it had done enough."""
        return self.status is not None and not self.first(StoppedEarly)

    @property
    def averages(self) -> list[str]:
        """The access paths of the weight copies that move like an average."""
        return self.updates[-1].moving if self.updates else []


def _joined(ranks: list[Update]) -> Update:
    if len(ranks) == 1:
        return ranks[0]
    losses = [each.loss for each in ranks if each.loss is not None]
    checksums: Any = {name: "|".join(getattr(each, name) for each in ranks) for name in _CHECKSUMS}
    averages = {name for each in ranks for name in each.averages}
    return replace(
        ranks[0],
        **checksums,
        skipped=any(each.skipped for each in ranks),
        loss=sum(losses) / len(losses) if losses else None,
        averages={
            name: "|".join(each.averages.get(name, "") for each in ranks) for name in averages
        },
        moving=sorted({name for each in ranks for name in each.moving}),
    )
