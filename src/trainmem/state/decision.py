"""Was everything restored? The one function that answers, from evidence. This imports no torch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

Restored = Literal["yes", "no", "unknown"]
CulpritT = TypeVar("CulpritT")
_WORST_FIRST: tuple[Restored, ...] = ("no", "unknown", "yes")


@dataclass(frozen=True)
class Evidence(Generic[CulpritT]):
    """What one check has shown, or what all checks have shown together.

    A check says "yes" only if it compared something and found it equal. One that had nothing to
    look at, and no doubt, returns no evidence.
    """

    restored: Restored
    reason: str = ""
    culprits: Sequence[CulpritT] = ()


def decide(evidence: Iterable[Evidence[CulpritT]]) -> Evidence[CulpritT]:
    """The worst answer, with its first reason and the culprits of all checks."""
    evidence = list(evidence)
    if not evidence:
        return Evidence("unknown", "Nothing was compared.")
    restored = min((check.restored for check in evidence), key=_WORST_FIRST.index)
    reasons = (check.reason for check in evidence if check.restored == restored and check.reason)
    culprits = [culprit for check in evidence for culprit in check.culprits]
    return Evidence(restored, next(reasons, ""), culprits)
