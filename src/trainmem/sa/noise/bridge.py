"""Let a noise source choose the batches of a training history."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trainmem.errors import InputError, check_phase_length
from trainmem.sa.noise.source import Noise, Walker, as_point, check_noise

History = tuple[list[Any], list[Any], list[Any]]


def histories(
    noise: Noise,
    batch: Callable[[Any, np.random.Generator], Any] | Sequence[Any],
    *,
    k: int,
    b_steps: int | None = None,
    x: Any = 0.0,
) -> Callable[[np.random.Generator], History]:
    """Let a noise source choose the training batches for `trainmem.backflow` and its like.

    The histories A and A′ are two independent runs of the noise, or two runs of a replayed log.
    B is a third, which both then share.

    Args:
        noise: The source.
        batch: `batch(z, rng)` makes the batch for a value of Z; or a list with one batch a symbol.
        k: The length of A and of A′.
        b_steps: The length of B. By default k.
        x: Where x is held, for noise that depends on it.

    Returns:
        A function from a NumPy Generator to the batches of A, A′ and B.

    Example:
        >>> from trainmem import sa
        >>> import numpy as np
        >>> draw = sa.histories(sa.markov([[0, 1], [1, 0]], start=0), ["cats", "dogs"], k=3)
        >>> draw(np.random.default_rng(0))[0]
        ['cats', 'dogs', 'cats']
    """
    check_phase_length("k", k)
    b_steps = k if b_steps is None else b_steps
    check_phase_length("b_steps", b_steps)
    check_noise(noise, max(k, b_steps))
    x, logged = as_point(x, "x"), noise.extent[0] if noise.extent else 3
    if logged < 2:
        raise InputError("A and A′ need two runs of the log to differ; replay it with group=.")

    def make(z: Any, rng: np.random.Generator) -> Any:
        if callable(batch):
            return batch(z, rng)
        if np.ndim(z) or z not in range(len(batch)):
            raise InputError(
                f"The noise gave {z}, and there are {len(batch)} batches; pass a function."
            )
        return batch[int(z)]

    def phase(run: int, length: int, rng: np.random.Generator) -> list[Any]:
        walker = Walker(noise, x, rng, run)
        return [make(walker.advance(x, int(n > 0), rng), rng) for n in range(length)]

    def draw(rng: np.random.Generator) -> History:
        first, second, third = np.resize(rng.permutation(logged), 3).tolist()
        return phase(first, k, rng), phase(second, k, rng), phase(third, b_steps, rng)

    return draw
