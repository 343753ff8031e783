"""What would each suspect do in the rest of the run, beyond the compared updates?"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from trainmem.audit.inside.actions.describe import described, resumed_value
from trainmem.launch.process.channel import Channel
from trainmem.launch.process.store import Snapshot
from trainmem.launch.suspect import Suspect
from trainmem.observe.discovery.live import Live
from trainmem.observe.flow.prospects import Prospect, prospects, unsaved_later
from trainmem.privacy import error_text, traceback_text
from trainmem.state.carriers import Key
from trainmem.state.checksums import checksum
from trainmem.state.compare import relative_distance
from trainmem.state.fingerprint import Entry, Fingerprint
from trainmem.stats.tolerances import ROUNDING


class Outlook:
    """`loader` is the one that feeds training, if any."""

    def __init__(self, live: Live, snapshot: Snapshot, loader: Any, channel: Channel) -> None:
        self._live = live
        self._snapshot = snapshot
        self._saved = _fingerprint_of(snapshot)
        self._loader = loader
        self._channel = channel

    def of(self, suspects: list[Suspect], keys: Mapping[str, list[Key]]) -> list[Suspect]:
        """The same suspects, each with what it reaches."""
        differing = [
            key
            for suspect in suspects
            for key in keys[suspect.name]
            if suspect.carrier or not self._is_rounding(key)
        ]
        by_key = prospects(
            self._live,
            self._saved,
            differing,
            loader=self._loader,
            saved_values=self._snapshot.values,
        )
        for failure in {prospect.failure for prospect in by_key.values() if prospect.failure}:
            self._tell(failure)
        return [_with_prospects(suspect, keys[suspect.name], by_key) for suspect in suspects]

    def untested(self, differing: Mapping[str, list[Key]]) -> list[Suspect]:
        """State that had not moved by this save, moves later, acts, and is passed to no save."""
        all_differing = [key for keys in differing.values() for key in keys]
        try:
            by_place = unsaved_later(self._live, self._saved, all_differing, loader=self._loader)
        except Exception as error:  # the comparison of the runs does not depend on this
            self._tell(error)
            return []
        values = self._live.read() if by_place else {}
        suspects = []
        for place, prospect in by_place.items():
            keys = [key for key in self._saved if key[:2] == place]
            suspect = described(":".join(place), keys, self._live, self._snapshot, values)
            suspects.append(
                replace(suspect, reach=prospect.reach, overwritten=prospect.is_overwritten)
            )
        return suspects

    def _is_rounding(self, key: Key) -> bool:
        right = self._snapshot.values[key]
        resumed = resumed_value(key, self._live, right, {})
        return type(right) is not int and (relative_distance(right, resumed) or 1) < ROUNDING

    def _tell(self, error: Exception) -> None:
        self._channel.log(traceback_text(error))
        self._channel.note(
            "The script's source could not be followed, to see what it reads after the "
            f"compared updates: {error_text(error)}"
        )


def _fingerprint_of(snapshot: Snapshot) -> Fingerprint:
    """As much of one as the flow reads: what has moved, and the whole numbers and flags."""
    fingerprint = {}
    for key, value in snapshot.values.items():
        digest = checksum(value) if isinstance(value, int | None) else ""
        number = value if type(value) is int else None
        moved = key not in snapshot.unmoved
        fingerprint[key] = Entry(key, "plain", "per rank", moved, digest, number)
    return fingerprint


def _with_prospects(suspect: Suspect, keys: list[Key], by_key: Mapping[Key, Prospect]) -> Suspect:
    followed = [key for key in keys if key in by_key]
    if suspect.carrier == "optimizer":
        unread = [key.slot for key in followed if by_key[key].reach is None]
        return replace(suspect, parts=[part for part in suspect.parts if part not in unread])
    if not followed:
        return suspect
    prospect = by_key[followed[0]]
    return replace(suspect, reach=prospect.reach, overwritten=prospect.is_overwritten)
