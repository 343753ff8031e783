"""Where this process differs from a snapshot, suspect by suspect."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from trainmem.launch.process.store import Snapshot
from trainmem.launch.suspect import BATCH_IN_HAND
from trainmem.observe.discovery.layout import Layout
from trainmem.observe.discovery.live import Live
from trainmem.observe.fingerprint import take
from trainmem.state.carriers import Key
from trainmem.state.compare import ABSENT, identical
from trainmem.state.fingerprint import Standing, compare


def suspect_of(key: Key, layout: Layout) -> str:
    """The unit of repair: one carrier of one object, one variable, or the batch in hand."""
    return BATCH_IN_HAND if key.owner in layout.batch else f"{key.carrier}:{key.owner}"


class Differences:
    """The mismatches of the two fingerprints, by the name of the suspect that each belongs to."""

    def __init__(self, live: Live, snapshot: Snapshot) -> None:
        self.live = live
        self.snapshot = snapshot
        self.values = live.read()
        self.fingerprint = take(live)
        self.keys: dict[str, list[Key]] = {}
        self._standings: dict[str, set[Standing]] = defaultdict(set)
        for mismatch in compare(snapshot.fingerprint, self.fingerprint):
            if not live.has(mismatch.owner):
                continue  # it is not bound yet, so the script sets it before it reads it
            name = suspect_of(mismatch.keys[0], live.layout)
            self.keys.setdefault(name, []).extend(mismatch.keys)
            self._standings[name].add(replace(mismatch, is_absent=False).standing)

    def standing(self, name: str) -> Standing:
        """The worst among this suspect's mismatches."""
        if "lost" in self._standings[name]:
            return "lost"
        return "open" if "open" in self._standings[name] else "harmless"

    def pair(self, key: Key) -> tuple[Any, Any]:
        """The snapshot's value and this process's. Either may be ABSENT."""
        right = self.snapshot.values.get(key, ABSENT)
        if key.owner not in self.live.variables:
            return right, self.values.get(key, ABSENT)
        # Of the values that a variable's names lead to, show one that differs.
        aliases = map(self.live.without_parameters, self.live.aliases(key.owner))
        return right, next((alias for alias in aliases if not identical(alias, right)), ABSENT)
