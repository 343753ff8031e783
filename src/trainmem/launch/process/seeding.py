"""Seeds imposed from outside. A request for fresh entropy gets the next number of a fixed series.

Seeds that the script chooses are left alone.
"""

import itertools
import random
import sys
from collections.abc import Callable
from typing import Any


def _without_entropy(seeder: Callable[..., Any], seed: int) -> Callable[..., Any]:
    series = itertools.count(seed + 1)

    def seeded(seed: Any = None, *rest: Any, **named: Any) -> Any:
        chosen = named.pop("a", seed)  # random.seed's name for it
        return seeder(next(series) % 2**32 if chosen is None else chosen, *rest, **named)

    return seeded


def seed_python(seed: int) -> None:
    random.seed(seed)
    random.seed = _without_entropy(random.seed, seed)


def seed_numpy(seed: int) -> None:
    module: Any = sys.modules["numpy.random"]
    module.seed(seed)
    module.seed = _without_entropy(module.seed, seed)
    module.default_rng = _without_entropy(module.default_rng, seed)


def seed_torch(seed: int) -> None:
    torch: Any = sys.modules["torch"]
    torch.manual_seed(seed)
    torch.seed = torch.random.seed = _without_entropy(
        lambda number: torch.manual_seed(number).initial_seed(), seed
    )
