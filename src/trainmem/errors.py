"""What trainmem raises and warns with."""

import difflib
import importlib
import warnings
from collections.abc import Iterable
from numbers import Integral
from typing import Any

MAX_BATCHES = 100_000  # in a probe or a phase, which are held in memory


class InputError(ValueError):
    """A mistake in what the user passed. The message names the cause and the fix.

    Example:
        >>> import trainmem as tm
        >>> try:
        ...     tm.stream("absent.csv")
        ... except tm.InputError as error:
        ...     print(error)
        There is no file absent.csv; check the path.
    """


class TrainmemWarning(UserWarning):
    """Something that makes a result less trustworthy than it looks.

    Example:
        >>> import warnings
        >>> import trainmem as tm
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("ignore", tm.TrainmemWarning)
        ...     found = tm.sa.predict(lambda x, z: z - x, tm.sa.elephant(0.9), 0.0)
        >>> len(found.cautions)  # the result keeps it too
        1
    """


def warn(message: str) -> None:
    warnings.warn(message, TrainmemWarning, stacklevel=2)


def check_choice(kind: str, given: object, valid: Iterable[str]) -> None:
    """Refuse a name that is not among the valid ones, listing them and the closest."""
    names = list(valid)
    if given in names:
        return
    close = difflib.get_close_matches(str(given).lower(), names, n=1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    raise InputError(f"Unknown {kind} {given!r}{hint}; choose from: {', '.join(names)}.")


def check_count(name: str, given: object, least: int = 1) -> None:
    if isinstance(given, bool) or not isinstance(given, Integral) or int(given) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {given!r}.")


def check_phase_length(name: str, given: int) -> None:
    check_count(name, given)
    if given > MAX_BATCHES:
        raise InputError(f"{name} is {given:,}, and a phase has at most {MAX_BATCHES:,} steps.")


def require(module: str, extra: str) -> Any:
    """Import what an extra installs, or give the line that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs {module.partition('.')[0]}; in trainmem's checkout, run: "
            f'pip install ".[{extra}]"'
        ) from error
