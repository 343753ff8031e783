"""Checksums of all of a script's live state, and their comparison."""

from collections.abc import Callable

from trainmem.observe.discovery.live import Live
from trainmem.state.carriers import Key
from trainmem.state.checksums import checksums

Fingerprint = dict[Key, str]


def fingerprint(live: Live, wanted: Callable[[Key], bool] = lambda key: True) -> Fingerprint:
    """It holds no value, and equal states give equal fingerprints in every process."""
    values = {key: value for key, value in live.read().items() if wanted(key)}
    return dict(zip(values, checksums(list(values.values())), strict=True))


def changed(before: Fingerprint, after: Fingerprint) -> list[Key]:
    """The keys whose checksums differ, or that only one of the two has."""
    return [key for key in {**before, **after} if before.get(key) != after.get(key)]
