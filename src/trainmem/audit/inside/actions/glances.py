"""A checksum of a small part of each value, cheap enough to take before every line of a resume."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainmem.audit.inside.actions.differences import suspect_of
from trainmem.launch.process.store import Snapshot
from trainmem.observe.compat.pytorch import direct_tensors
from trainmem.observe.discovery.access_paths import AccessPath, Scope
from trainmem.observe.discovery.kinds import Kind, kind_of
from trainmem.observe.discovery.live import global_adapters
from trainmem.state.carriers import TABLE, WIRING
from trainmem.state.checksums import checksum
from trainmem.state.rng import GeneratorAdapter
from trainmem.state.values import fields_of, has_data, leaves, local

_ELEMENTS = 4  # of each tensor
_LEAVES = 1024  # of each object
_LEAVES_OF_A_VARIABLE = 16


@dataclass(frozen=True)
class Glance:
    """It holds nothing of the script's, so it can be read before the script has its classes."""

    carrier: str
    owner: str
    kind: Kind
    access_path: AccessPath  # empty for a global generator

    @property
    def is_slow(self) -> bool:
        return self.kind in ("module", "optimizer") and self.carrier != "schedule"

    def take(self, scope: Scope) -> str:
        """Empty if the value is not there yet."""
        try:
            return self._checksum(scope)
        except Exception:  # an object may be half built, and a line's number is not worth a run
            return ""

    def _checksum(self, scope: Scope) -> str:
        if not self.access_path:
            adapter = global_adapters().get(self.owner)
            return checksum(list(adapter.read().values())) if adapter else ""
        value = scope.get(self.access_path)
        if self.kind == "variable":
            return checksum(_heads(leaves(value), _LEAVES_OF_A_VARIABLE))
        if kind_of(value, is_light=True) != self.kind:
            return ""
        if self.kind == "generator":
            return checksum(list(GeneratorAdapter(value, self.owner).read().values()))
        return checksum(_heads(leaves(self._state_of(value)), _LEAVES))

    def _state_of(self, live: Any) -> Any:
        """Without `state_dict`, which may be a collective, or the user's own code."""
        if self.kind == "module":
            parameters, buffers = direct_tensors(list(live.modules()), set())
            return buffers if self.carrier == "buffers" else parameters
        if self.kind == "optimizer" and self.carrier == "schedule":
            return [group.get("lr") for group in live.param_groups]
        if self.kind == "optimizer":
            return fields_of(live).get("state")
        return [value for _, value in sorted(fields_of(live).items())]


Glances = dict[str, tuple[Glance, str]]  # by suspect, with what it gave in the uninterrupted run


def glances_at(snapshot: Snapshot, scope: Scope, suspects: Collection[str] = ()) -> Glances:
    """At all that is quick to follow, and at `suspects`."""
    entries = {entry.path: entry for entry in snapshot.layout.entries}
    glances = {}
    for key in snapshot.values:
        name = suspect_of(key, snapshot.layout)
        entry = entries.get(key.owner)
        if name in glances or key.owner in snapshot.layout.batch or key.carrier == WIRING:
            continue
        if entry is None and key.carrier == "rng":
            glances[name] = Glance(key.carrier, key.owner, "generator", ())
        elif entry and entry.kind == "variable" and (entry.users or name in suspects):
            glances[name] = Glance(key.carrier, key.owner, "variable", entry.access_paths[0])
        elif entry and (TABLE[key.carrier].is_saved or key.carrier == "rng"):
            glances[name] = Glance(key.carrier, key.owner, entry.kind, entry.access_paths[0])
    return {
        name: (glance, glance.take(scope))
        for name, glance in glances.items()
        if name in suspects or not glance.is_slow
    }


def of_global_generators() -> Glances:
    return {f"rng:{name}": (Glance("rng", name, "generator", ()), "") for name in global_adapters()}


def _heads(values: Iterator[Any], most: int) -> list[Any]:
    heads: list[Any] = []
    for value in islice(values, most):
        if isinstance(value, Tensor) and has_data(value):
            heads.append(_first_elements(local(value).detach()))
        elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            heads.append(value.flat[:_ELEMENTS].tolist())
        elif isinstance(value, int | float | str):
            heads.append(value)
    return heads


def _first_elements(tensor: Tensor) -> Tensor | None:
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_quantized:
        return None
    if not tensor.numel():
        return None
    return tensor[(0,) * (tensor.ndim - 1)][:_ELEMENTS] if tensor.ndim else tensor
