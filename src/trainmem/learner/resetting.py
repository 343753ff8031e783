"""Reset carriers in a state: the optimizer's to a new optimizer's, and others to the start."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from trainmem.errors import InputError
from trainmem.learner.learner import Learner
from trainmem.report.text import counted
from trainmem.state import optimizer_reset
from trainmem.state.carriers import Key, as_selectors, check_slots, select
from trainmem.state.inventory import as_list
from trainmem.state.optimizers import OptimizerAdapter
from trainmem.state.snapshot import State
from trainmem.state.storage import Place


@dataclass
class Resetter:
    learner: Learner
    optimizers: Sequence[OptimizerAdapter]
    place: Place
    base: State
    load: Callable[[State], None]  # into the live objects, with the weights that one would save
    updated: Callable[[State], State]  # a state, with what has since changed in the live objects
    _resets: dict[str, optimizer_reset.OptimizerReset] = field(default_factory=dict)

    def reset(self, state: State, carriers: str | Iterable[str]) -> State:
        selectors = as_selectors(carriers)
        check_slots({**self.base, **state}, selectors)
        chosen = select({**self.base, **state}, selectors)
        state = state.take_keys([k for k in chosen if k.carrier != "optimizer"], source=self.base)
        gradients = [key for key in chosen if key.carrier == "gradients" and key.slot]
        state = state.take_keys(gradients, source=State({}))
        for adapter in self.optimizers:
            keys = {key for key in state.only("optimizer") if _belongs(key, adapter)}
            if keys <= set(chosen) and (keys or "optimizer" in selectors):
                state = self._fresh(state, adapter, keys)
            elif some := keys & set(chosen):
                optimizer_reset.warn_if_unbalanced({k.slot for k in some}, {k.slot for k in keys})
                starts = {k: optimizer_reset.slot_at_start(k, state[k], adapter) for k in some}
                state = State({**state, **self.place.copy(starts)})
        return state

    def _fresh(self, state: State, adapter: OptimizerAdapter, keys: set[Key]) -> State:
        if optimizer_reset.starts_empty(adapter):
            return state.take_keys(keys, source=State({}))
        load = partial(self.load, state)
        if adapter.owner not in self._resets:
            index = self.optimizers.index(adapter)
            factory = self.learner.optimizer_factory and partial(self._new_optimizer, index)
            self._resets[adapter.owner] = optimizer_reset.OptimizerReset(adapter, factory, load)
        load()
        self._resets[adapter.owner].apply()
        return self.updated(state)

    def _new_optimizer(self, index: int) -> Any:
        assert self.learner.optimizer_factory is not None
        built = as_list(self.learner.optimizer_factory(self.learner.model))
        if len(built) != len(self.optimizers):
            wanted = counted(len(self.optimizers), "optimizer")
            raise InputError(f"optimizer_factory must build {wanted}.")
        return built[index]


def _belongs(key: Key, adapter: OptimizerAdapter) -> bool:
    return key.owner == adapter.owner or key.owner.startswith(f"{adapter.owner}.")
