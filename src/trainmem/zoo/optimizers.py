"""The built-in optimizers, with the settings that they have unless a study gives others."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor, optim


def muon(parameters: Iterable[Tensor], lr: float = 0.02, **options: Any) -> list[optim.Optimizer]:
    """Muon takes matrices only, so AdamW trains the rest."""
    parameters = list(parameters)
    matrices, rest = ([p for p in parameters if (p.ndim == 2) == flat] for flat in (True, False))
    return [optim.Muon(matrices, lr=lr, **options), optim.AdamW(rest, lr=1e-3)]


OPTIMIZERS: dict[str, Callable[..., Any]] = {
    # The published one. Its learning rate and momentum come from the regime.
    "protocol": partial(optim.SGD, lr=0.02, momentum=0.9, weight_decay=1e-4),
    "sgd": partial(optim.SGD, lr=0.1),
    "momentum": partial(optim.SGD, lr=0.02, momentum=0.9),
    "nesterov": partial(optim.SGD, lr=0.02, momentum=0.9, nesterov=True),
    "rmsprop": partial(optim.RMSprop, lr=1e-3),
    "adamw": partial(optim.AdamW, lr=1e-3),
    "muon": muon,
}
