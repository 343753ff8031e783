"""A hyperparameter that a branch changes. This imports no torch."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trainmem.errors import check_choice

CLIP = "clip"  # no field of a parameter group
_BETAS = {"beta1": 0, "momentum": 0, "beta2": 1}
_WITHOUT_BETAS = {"beta1": "momentum", "beta2": "alpha"}  # as SGD and RMSprop call them

Groups = Sequence[Mapping[str, Any]]


class Setting(NamedTuple):
    name: str
    value: float
    is_factor: bool = False  # on whatever the script or its scheduler has set

    def fields(self, groups: Groups) -> list[dict[str, Any]]:
        """For each parameter group, what to set."""
        # Groups that a script spares from weight decay, as its norms and biases, stay spared.
        spares = self.name == "weight_decay" and any(group.get(self.name) for group in groups)
        return [
            {} if spares and not group.get(self.name) else self._in_group(group) for group in groups
        ]

    def _in_group(self, group: Mapping[str, Any]) -> dict[str, Any]:
        if self.name in _BETAS and group.get("betas"):
            betas = list(group["betas"])
            betas[_BETAS[self.name]] = self.value
            return {"betas": tuple(betas)}
        name = self.name if self.name in group else _WITHOUT_BETAS.get(self.name, "")
        if not _is_number(group.get(name)):
            return {}
        return {name: group[name] * self.value if self.is_factor else self.value}

    def check(self, groups: Groups) -> None:
        if self.name != CLIP and not any(self.fields(groups)):
            names = {name for group in groups for name in group if _is_number(group[name])}
            betas = {"beta1", "beta2"} if any("betas" in group for group in groups) else set()
            check_choice("hyperparameter", self.name, sorted(names | betas | {CLIP}))


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and not isinstance(value, bool)
