"""Reset carriers in a state: the optimizer's to a new optimizer's, and others to the start."""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from trainmem.errors import InputError
from trainmem.state import optimizer_reset
from trainmem.state.carriers import Key, as_selectors, check_slots, select
from trainmem.state.inventory import as_list
from trainmem.state.optimizers import OptimizerAdapter
from trainmem.state.snapshot import State

if TYPE_CHECKING:
    from trainmem.engines.loop import LoopEngine


class Resetter:
    def __init__(self, loop: "LoopEngine") -> None:
        self.loop = loop
        self._resets: dict[str, optimizer_reset.OptimizerReset] = {}

    def reset(self, state: State, carriers: str | Iterable[str]) -> State:
        selectors = as_selectors(carriers)
        check_slots({**self.loop.base, **state}, selectors)
        chosen = select({**self.loop.base, **state}, selectors)
        state = state.take_keys(
            [k for k in chosen if k.carrier != "optimizer"], source=self.loop.base
        )
        state = state.take_keys(
            [k for k in chosen if k.carrier == "gradients" and k.slot], source=State({})
        )
        for adapter in self.loop.optimizers:
            own = {key for key in state.only("optimizer") if _belongs(key, adapter)}
            if own <= set(chosen) and (own or "optimizer" in selectors):
                state = self._fresh(state, adapter, own)
            elif some := own & set(chosen):
                optimizer_reset.warn_if_unbalanced(
                    {key.slot for key in some}, {key.slot for key in own}
                )
                starts = {
                    key: optimizer_reset.slot_at_start(key, state[key], adapter) for key in some
                }
                state = State({**state, **self.loop.place.copy(starts)})
        return state

    def _fresh(self, state: State, adapter: OptimizerAdapter, own: set[Key]) -> State:
        if optimizer_reset.starts_empty(adapter):
            return state.take_keys(own, source=State({}))
        load = partial(self.loop.load_for_evaluation, state)  # the weights that one would save
        if adapter.owner not in self._resets:
            index = self.loop.optimizers.index(adapter)
            factory = self.loop.learner.optimizer_factory and partial(self._new_optimizer, index)
            self._resets[adapter.owner] = optimizer_reset.OptimizerReset(adapter, factory, load)
        load()
        self._resets[adapter.owner].apply()
        return self.loop.updated(state)

    def _new_optimizer(self, index: int) -> Any:
        assert self.loop.learner.optimizer_factory is not None
        built = as_list(self.loop.learner.optimizer_factory(self.loop.learner.model))
        if len(built) != len(self.loop.optimizers):
            raise InputError(
                f"optimizer_factory must build {len(self.loop.optimizers)} optimizer(s)."
            )
        return built[index]


def _belongs(key: Key, adapter: OptimizerAdapter) -> bool:
    return key.owner == adapter.owner or key.owner.startswith(f"{adapter.owner}.")
