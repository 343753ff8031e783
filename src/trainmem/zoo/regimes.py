"""The five regimes of Sevetlidis and Pavlidis (2026), their two controls, and two plain ones."""

from typing import Any


def _published(
    k: int, lr: float, momentum: float, augmentations: str, overlap: float, match: bool
) -> dict[str, Any]:
    transforms = dict(zip(("a", "a_prime", "b"), augmentations.split(), strict=True))
    numbers = {"k": k, "lr": lr, "momentum": momentum, "overlap": overlap, "match": match}
    return {"histories": "augmentation", "reuse": True, **transforms, **numbers}


REGIMES: dict[str, dict[str, Any]] = {
    "standard": _published(3, 0.02, 0.90, "weak color weak", 0.5, True),
    "resonant-strong": _published(6, 0.03, 0.99, "color blur weak", 1.0, True),
    "resonant-mid": _published(6, 0.03, 0.95, "color blur weak", 0.75, True),
    "orthogonal": _published(6, 0.03, 0.99, "color blur blur", 0.0, False),
    "negative": _published(1, 0.005, 0.0, "none none none", 0.0, False),
    "placebo": _published(3, 0.02, 0.90, "weak weak weak", 0.5, True),
    "no-momentum": _published(3, 0.02, 0.0, "weak color weak", 0.5, True),
    "rows": {"histories": "rows"},
    "order": {"histories": "order"},
}
