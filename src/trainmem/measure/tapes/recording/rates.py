"""Notice which fields of the parameter groups the script sets between steps, and to what."""

from collections.abc import Sequence
from typing import Any

from trainmem.state.compare import identical
from trainmem.state.optimizers import group_fields, held_parameters
from trainmem.state.values import copied

Fields = list[dict[str, Any]]  # for each of an optimizer's groups


def fields_now(optimizer: Any) -> Fields:
    groups = optimizer.param_groups
    return [{name: copied(group[name]) for name in group_fields(group)} for group in groups]


class Rates:
    """What an optimizer itself changes in its groups, such as a step count, is its own state."""

    def __init__(self, optimizers: Sequence[Any]) -> None:
        self._optimizers = optimizers
        self._after = list(map(fields_now, optimizers))
        self._before = self._after
        self._stepping: set[int] = set()
        self.stepped: set[int] = set()  # by their places in the list
        self.set_by_script: set[tuple[int, int, str]] = set()  # optimizer, group and field

    def before_step(self) -> None:
        self._before = list(map(fields_now, self._optimizers))
        for index, pair in enumerate(zip(self._after, self._before, strict=True)):
            for group, (old, new) in enumerate(zip(*pair, strict=False)):
                changed = (name for name in new if not identical(old.get(name), new[name]))
                self.set_by_script.update((index, group, name) for name in changed)

    def on_step(self, optimizer: Any) -> None:
        """`optimizer` may be one inside a wrapper."""
        first = set(map(id, held_parameters(optimizer)[:1]))
        for index, known in enumerate(self._optimizers):
            if first & set(map(id, held_parameters(known))):
                self._stepping.add(index)

    def after_step(self) -> dict[int, Fields]:
        """The fields with which each optimizer has just stepped."""
        self._after = list(map(fields_now, self._optimizers))
        stepping, self._stepping = self._stepping, set()
        self.stepped |= stepping
        return {index: self._before[index] for index in stepping}
