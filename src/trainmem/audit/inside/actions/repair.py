"""Compare this process with a snapshot of the reference, suspect by suspect, and repair it."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from trainmem.audit.inside.actions.describe import described
from trainmem.audit.inside.actions.stage import StageFinder
from trainmem.launch.process.store import Snapshot
from trainmem.launch.suspect import BATCH_IN_HAND, Suspect
from trainmem.observe.discovery.layout import Layout
from trainmem.observe.discovery.links import is_link
from trainmem.observe.discovery.live import Live
from trainmem.privacy import error_text
from trainmem.state.carriers import WIRING, Key
from trainmem.state.compare import differing
from trainmem.state.digests import Digest
from trainmem.state.values import leaves

# Wiring is repaired first, from the outside in, since it decides which objects the rest is about.
_LINKS, _INNER_WIRING, _VALUES = range(3)


def suspect_of(key: Key, layout: Layout) -> str:
    """The unit of repair: one carrier of one object, one variable, or the batch in hand."""
    return BATCH_IN_HAND if key.owner in layout.batch else f"{key.carrier}:{key.owner}"


def differences(
    live: Live, reference: Mapping[Key, Any], values: Mapping[Key, Any]
) -> dict[str, list[Key]]:
    """The keys that differ, by suspect. `values` are what `live` holds now."""
    present = {owner for owner in {key.owner for key in reference} if live.has(owner)}
    objects = (present | live.of_kind("optimizer").keys()) - live.variables.keys()
    variables = present - objects
    keys = differing(
        {key: value for key, value in reference.items() if key.owner in objects},
        {key: value for key, value in values.items() if key.owner in objects},
    )
    keys += [
        key
        for key, value in reference.items()
        if key.owner in variables and live.variable_differs(key.owner, value)
    ]
    by_suspect = defaultdict(list)
    for key in keys:
        by_suspect[suspect_of(key, live.layout)].append(key)
    return by_suspect


def compare(live: Live, snapshot: Snapshot) -> list[Suspect]:
    values = live.read()
    differing_keys = differences(live, snapshot.values, values)
    return [described(name, keys, live, snapshot, values) for name, keys in differing_keys.items()]


def repair(
    live: Live, snapshot: Snapshot, names: Collection[str], finder: StageFinder | None = None
) -> list[Suspect]:
    """Put the named suspects back, and describe those that differed."""
    repaired = []
    for layer in sorted({_layer_of(name) for name in names}):
        values = live.read()
        chosen = {
            name: keys
            for name, keys in differences(live, snapshot.values, values).items()
            if name in names and _layer_of(name) == layer
        }
        lost = finder.find(chosen, live, snapshot, values) if finder and layer == _VALUES else {}
        suspects = [described(name, keys, live, snapshot, values) for name, keys in chosen.items()]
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
