"""Build a new instance of a live optimizer, from the arguments that can be read off it."""

import inspect
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from trainmem.state.optimizers import (
    argument_names,
    constructor_of,
    held_parameters,
    is_optimizer,
    nested,
    wrapped,
)


def rebuilt(optimizer: Any, fields: Collection[str], guesses: Mapping[str, Any]) -> Any:
    """A new instance on the same parameters, whose groups are given these of the live fields.

    `guesses` stand in for arguments that cannot be read, which otherwise take their defaults.
    """
    kind: Any = type(optimizer)
    first, named, takes_more = constructor_of(kind)
    known = {**guesses, **_stored(optimizer)}
    arguments = {name: known[name] for name in named if name in known}
    inner = list(wrapped(optimizer).values())
    if inner and "param" not in first:
        target = rebuilt(inner[0], fields, guesses)
    else:  # a wrapper such as SAM builds its inner optimizer from a class
        arguments = {n: type(v) if is_optimizer(v) else v for n, v in arguments.items()}
        target = [
            {
                f: list(v) if f == "params" else v
                for f, v in group.items()
                if f in {*fields, "params"}
            }
            for group in optimizer.param_groups
        ]
    defaults = getattr(optimizer, "defaults", {}) if takes_more else {}
    with suppress(TypeError):
        return kind(target, **{**defaults, **arguments})
    accepted = argument_names(optimizer)
    return kind(target, **{n: v for n, v in {**defaults, **arguments}.items() if n in accepted})


def unread_defaults(optimizer: Any) -> dict[str, Any]:
    """The default of each optional argument that is not stored under its own name."""
    unread = {}
    for layer in nested(optimizer):
        kind: Any = type(layer)
        for name, default in constructor_of(kind).named.items():
            if default is not inspect.Parameter.empty and name not in _stored(layer):
                unread[name] = default
    return unread


def _stored(optimizer: Any) -> dict[str, Any]:
    attributes = {name.lstrip("_"): value for name, value in vars(optimizer).items()}
    return {**attributes, **getattr(optimizer, "defaults", {})}


@contextmanager
def no_new_hooks(optimizer: Any) -> Iterator[None]:
    """Remove the hooks that a constructor in the block puts on the optimizer's parameters."""
    kinds = ("_backward_hooks", "_post_accumulate_grad_hooks")
    before = [(p, k, set(getattr(p, k) or ())) for p in held_parameters(optimizer) for k in kinds]
    try:
        yield
    finally:
        for parameter, kind, handles in before:
            for handle in set(getattr(parameter, kind) or ()) - handles:
                del getattr(parameter, kind)[handle]
