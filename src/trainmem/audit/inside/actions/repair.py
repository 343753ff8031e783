"""Give this process the values of a snapshot, suspect by suspect."""

from collections.abc import Collection
from dataclasses import replace

from trainmem.audit.inside.actions.describe import described
from trainmem.audit.inside.actions.differences import Differences
from trainmem.audit.inside.actions.stage import StageFinder
from trainmem.launch.process.store import Snapshot
from trainmem.launch.suspect import Suspect
from trainmem.observe.discovery.links import is_link
from trainmem.observe.discovery.live import Live
from trainmem.privacy import error_text
from trainmem.state.carriers import WIRING, Key
from trainmem.state.digests import Digest
from trainmem.state.values import leaves

# Wiring is repaired first, from the outside in, since it decides which objects the rest is about.
_LINKS, _INNER_WIRING, _VALUES = range(3)


def repair(
    live: Live, snapshot: Snapshot, names: Collection[str], finder: StageFinder | None = None
) -> list[Suspect]:
    """Put the named suspects back, and describe those that differed."""
    repaired = []
    for layer in sorted({_layer_of(name) for name in names}):
        differences = Differences(live, snapshot)
        chosen = {
            name: keys
            for name, keys in differences.keys.items()
            if name in names and _layer_of(name) == layer
        }
        lost = finder.find(chosen, differences) if finder and layer == _VALUES else {}
        suspects = [described(name, keys, differences) for name, keys in chosen.items()]
        for suspect in suspects:
            error = _write(live, chosen[suspect.name], snapshot)
            repaired.append(replace(suspect, lost=lost.get(suspect.name), error=error))
    return repaired


def _write(live: Live, keys: list[Key], snapshot: Snapshot) -> str:
    """Returns the error, if the reference's values do not fit here."""
    if any(isinstance(leaf, Digest) for key in keys for leaf in leaves(snapshot.values.get(key))):
        return "It did not differ in the first resume, so only its checksum was kept."
    try:
        live.write(keys, snapshot.values)
    except (RuntimeError, LookupError, AttributeError, TypeError, ValueError) as error:
        return error_text(error)
    return ""


def _layer_of(name: str) -> int:
    carrier, _, owner = name.partition(":")
    if carrier != WIRING:
        return _VALUES
    return _LINKS if is_link(owner) else _INNER_WIRING
