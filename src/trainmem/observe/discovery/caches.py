"""Buffers that a module grows on demand, such as a table of positions.

A resume starts with a shorter one, and rightly so. Its size is not compared, but only its effect.
"""

from typing import Any

import torch

from trainmem.observe.compat.pytorch import unsaved_buffers
from trainmem.observe.discovery.live import Live

Shapes = dict[tuple[str, str], torch.Size]  # by owner and name


def unsaved_shapes(live: Live) -> Shapes:
    return {
        (owner, name): buffer.shape
        for owner, module in live.of_kind("module").items()
        for name, buffer in unsaved_buffers(module)
    }


def grown_since(before: Shapes, live: Live) -> list[tuple[str, str]]:
    return [name for name, shape in unsaved_shapes(live).items() if before.get(name) != shape]


def places_of_grown(live: Live) -> set[tuple[int, Any]]:
    """The id of the very module that has each, and its name there."""
    modules = live.of_kind("module")
    parts = ((modules[o], *name.rpartition(".")) for o, name in live.layout.grown if o in modules)
    return {(id(module.get_submodule(prefix)), name) for module, prefix, _, name in parts}
