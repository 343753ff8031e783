"""Is it only rounding? The one rule, for the audit's resumes and for replays and branches.

A gap is the distance between two runs in one update. It is more than rounding if it is above its
limit, and then comes at once, comes again, or is large.
"""

from collections.abc import Iterable, Mapping, Sequence

from trainmem.stats import tolerances

# Of one update: each carrier whose gap is above its limit, and whether that alone settles it.
Excesses = Mapping[str, bool]


def limit_of_precision(epsilons: Iterable[float] = ()) -> float:
    """The largest relative gap that rounding leaves in one pass, in types of these precisions."""
    coarsest = max(epsilons, default=0.0)
    return max(tolerances.ROUNDING, tolerances.LAST_BITS * coarsest)


def limit_of_noise(carrier: str, noise: float, least: float) -> float:
    """The limit of a gap, where two runs that were given the same are `noise` apart."""
    return max(tolerances.TIMES_THE_NOISE[carrier] * noise, least)


def is_large(gap: float, size: float = 1.0) -> bool:
    """Is it more than one flipped ReLU would do to tensors of this size?"""
    return gap > tolerances.LARGE * size


def may_be_a_kink(gap: float, limit: float) -> bool:
    """Could a flipped ReLU or maximum open this gap, where rounding alone stays within `limit`?

    Both are relative. A unit that moves the gradients by g is one of 1/g² such units, and each
    flips with a chance of about the noise. So a flip in bf16 may be large, and one in float32 not.
    """
    return gap**2 <= limit


def are_too_many_kinks(kinks: int, updates: int) -> bool:
    """For chance, in `updates` in which two runs that were given the same showed none so large."""
    return kinks >= max(2, min(updates / 2, tolerances.KINKS))


def first_beyond_chance(updates: Sequence[Excesses]) -> int | None:
    """The index of the first update whose gap is more than rounding."""
    for index, excesses in enumerate(updates):
        following = updates[index + 1 : index + 1 + tolerances.AGAIN_WITHIN]
        again = {carrier for later in following for carrier in later}
        for carrier, settles in excesses.items():
            if settles or index == 0 or carrier in again:
                return index
    return None
