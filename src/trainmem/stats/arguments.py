"""Checks of numeric options. YAML gives 1e-3 as text, so the error has to name the option."""

from typing import Any

from trainmem.errors import InputError


def check_number(name: str, given: Any) -> None:
    if isinstance(given, str | bytes) or not hasattr(given, "__float__"):
        hint = "; convert text with float()" if isinstance(given, str) else ""
        raise InputError(f"{name} must be a number, not {given!r}{hint}.")


def check_positive(name: str, given: Any) -> None:
    check_number(name, given)
    if not given > 0:
        raise InputError(f"{name} must be positive, not {given!r}.")
