"""Read the position of an iterator, such as `itertools.cycle`, without moving it."""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

_AHEAD = 1000  # items that stand for its position
_HOLDERS: tuple[Any, ...] = ([], (), range(0), {}, {}.values(), {}.items())
_BUILT_IN = {type(iter(holder)) for holder in _HOLDERS}
_KINDS = {*_BUILT_IN, itertools.count, itertools.cycle, itertools.repeat}


def is_iterator(value: Any) -> bool:
    return type(value) in _KINDS


def upcoming(iterator: Any) -> list[Any] | None:
    """The next items that it would give. None if it cannot be copied."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python 3.14 cannot copy those of itertools any more
            return list(itertools.islice(_copy(iterator), _AHEAD))
    except TypeError:
        return None


def _copy(value: Any) -> Any:
    if not isinstance(value, Iterator):
        return value
    if not is_iterator(value):
        raise TypeError("To copy it would use it up.")
    recipe: Any = value.__reduce__()
    make, arguments, *state = recipe
    copy = make(*map(_copy, arguments))
    if state and isinstance(state[0], tuple):  # a cycle adds to its list as it goes
        copy.__setstate__((list(state[0][0]), *state[0][1:]))
    elif state and state[0] is not None:
        copy.__setstate__(state[0])
    return copy
