"""Did the state come back? The one fingerprint, and the one comparison. This imports no torch.

`observe/fingerprint.py` takes a fingerprint of a live script. `compare` says where two differ, and
what each difference would mean if nothing else were known. The audit and the watch know more. They
settle the open mismatches, may clear a lost one by evidence, and hand the result to
`state/decision.py`. Keys and carriers, such as "wiring", are explained in `state/carriers.py`.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal, NamedTuple

from trainmem.state.carriers import WIRING, Key

# "state" belongs to a module, an optimizer or the like. A "position" belongs to a source of data.
# "plain" is any other variable. A "cache" is filled again, so no resume owes it.
Role = Literal["state", "generator", "position", "plain", "cache"]
Spread = Literal["replicated", "per rank", "shard"]  # over the ranks
Standing = Literal["lost", "open", "harmless"]
# The checksum of an attribute or an item that its holder lacks. It counts as a changed value.
ABSENT = "absent"


class Entry(NamedTuple):
    """One value of a state."""

    key: Key
    role: Role
    spread: Spread
    moved: bool  # training has changed it
    checksum: str
    whole_number: int | None = None  # its value, if it is one


Fingerprint = dict[Key, Entry]


@dataclass(frozen=True)
class Mismatch:
    """The values of one carrier of one object that differ, and that have one role."""

    carrier: str
    owner: str
    role: Role
    changed: list[Key]  # both sides have them
    missing: list[Key]  # only the saved state has them
    added: list[Key]  # only the present state has them
    moved: bool  # training had changed one of them before the save
    is_absent: bool  # the present state has nothing at all of that object

    @property
    def keys(self) -> list[Key]:
        return [*self.changed, *self.missing, *self.added]

    @property
    def standing(self) -> Standing:
        """The presumption, before any further evidence. An open one cannot do without that."""
        if self.role == "cache":
            return "harmless"
        if self.is_absent:  # the script may not have bound it yet
            return "open" if self.moved else "harmless"
        if self.role in ("plain", "position"):
            return "open"  # only the rest of the script can tell whether it is read
        if self.carrier == WIRING:
            return "lost"
        if self.carrier == "schedule":
            return "open"  # it may give the same rates from another position
        if not (self.changed or self.missing):
            return "open"  # a load may create slots that training had not needed yet
        if self.carrier in ("optimizer", "scaler", "other"):  # the last is a module's mode here
            return "lost"
        # A frozen copy or an idle generator matters only if something comes to read it.
        return "lost" if self.moved else "open"


def compare(saved: Fingerprint, now: Fingerprint) -> list[Mismatch]:
    """Where `now` differs from `saved`. An object that only `now` has is no difference."""
    groups: dict[tuple[str, str, Role], list[Key]] = defaultdict(list)
    for key, entry in saved.items():
        if key not in now or now[key].checksum != entry.checksum:
            groups[key.carrier, key.owner, entry.role].append(key)
    saved_owners = {key.owner for key in saved}
    for key, entry in now.items():
        if key not in saved and key.owner in saved_owners:
            groups[key.carrier, key.owner, entry.role].append(key)
    present_owners = {key.owner for key in now}
    return [
        Mismatch(
            carrier,
            owner,
            role,
            changed=[key for key in keys if key in saved and key in now],
            missing=[key for key in keys if key not in now],
            added=[key for key in keys if key not in saved],
            moved=any(saved[key].moved for key in keys if key in saved),
            is_absent=owner not in present_owners,
        )
        for (carrier, owner, role), keys in groups.items()
    ]
