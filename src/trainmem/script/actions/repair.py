"""Compare this process with a snapshot of the reference, suspect by suspect, and repair it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from trainmem.observe.discovery.layout import Layout
from trainmem.observe.discovery.live import Live
from trainmem.observe.discovery.uses import names_in_use
from trainmem.script.actions.describe import BATCH, described
from trainmem.script.actions.snapshots import Snapshot
from trainmem.script.protocol import Lost, Suspect
from trainmem.state.carriers import WIRING, Key
from trainmem.state.compare import differing

Explain = Callable[[dict[str, list[Key]], Live, Snapshot, Mapping[Key, Any]], dict[str, Lost]]


def suspect_of(key: Key, layout: Layout) -> str:
    """The unit of repair: one carrier of one object, one variable, or the batch in hand."""
    return BATCH if key.owner in layout.batch else f"{key.carrier}:{key.owner}"


def _suspects(
    live: Live, theirs: Mapping[Key, Any], ours: Mapping[Key, Any]
) -> dict[str, list[Key]]:
    present = {owner for owner in {key.owner for key in theirs} if live.has(owner)}
    objects = (present | live.of_kind("optimizer").keys()) - live.variables.keys()
    variables = present - objects
    first, second = ({k: side[k] for k in side if k.owner in objects} for side in (theirs, ours))
    keys = differing(first, second)
    keys += [
        key
        for key, value in theirs.items()
        if key.owner in variables and live.variable_differs(key.owner, value)
    ]
    found = defaultdict(list)
    for key in keys:
        found[suspect_of(key, live.layout)].append(key)
    return found


def compare(live: Live, snapshot: Snapshot) -> list[Suspect]:
    ours, in_use = live.read(), names_in_use(live.scope)
    used = {
        path
        for path, variable in live.variables.items()
        if any(str(access_path[-1][1]) in in_use for access_path in variable.access_paths)
    }
    return [
        replace(described(name, keys, live, snapshot, ours), used=keys[0].owner in used)
        for name, keys in _suspects(live, snapshot.values, ours).items()
    ]


def repair(
    live: Live, snapshot: Snapshot, names: Collection[str], explain: Explain | None = None
) -> list[Suspect]:
    """Put the named suspects back, and describe those that differed.

    Wiring goes first, from the outside in, since it decides which objects the rest is about.
    """
    changed: list[Suspect] = []
    for layer in sorted({_layer_of(name) for name in names}):
        ours = live.read()
        found = _suspects(live, snapshot.values, ours)
        found = {n: keys for n, keys in found.items() if n in names and _layer_of(n) == layer}
        lost = explain(found, live, snapshot, ours) if explain and layer == 2 else {}
        changed += [
            replace(described(name, keys, live, snapshot, ours), lost=lost.get(name))
            for name, keys in found.items()
        ]
        for keys in found.values():
            # If it does not fit here, the runs will go on differing.
            with suppress(RuntimeError, LookupError, AttributeError, TypeError, ValueError):
                live.write(keys, snapshot.values)
    return changed


def _layer_of(name: str) -> int:
    return 0 if name.startswith(f"{WIRING}:references to ") else 1 if name.startswith(WIRING) else 2
