"""Put the script's objects into a Learner whose step is the replay."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from trainmem.learner.learner import Learner
from trainmem.measure.tapes.recording.holdings import Holdings
from trainmem.measure.tapes.replaying.predictions import Predictor
from trainmem.measure.tapes.replaying.replay import TapeReplay
from trainmem.state.carriers import Key
from trainmem.state.inventory import Inventory
from trainmem.state.optimizers import held_parameters
from trainmem.state.rng import global_generators


class ReplayLearner(Learner):
    replay: TapeReplay
    networks: Sequence[str] = ()  # the names of the trained ones, if there are several

    @property
    def inventory(self) -> Inventory:
        inventory = super().inventory
        position = [self.replay.position] if hasattr(self, "replay") else []
        return replace(inventory, schedulers=[*self.schedulers, *position])


class Parts:
    """Sorts what the recording touched. `changed` are the keys that its updates changed."""

    def __init__(self, holdings: Holdings, optimizers: list[Any], changed: Sequence[Key]) -> None:
        self._holdings = holdings
        self._optimizers = optimizers
        self._changed = [key for key in changed if key.carrier in ("weights", "buffers", "average")]
        self._owners = {key.owner for key in changed if key.carrier != "other"}
        self._trained = {id(p): p for optimizer in optimizers for p in held_parameters(optimizer)}
        self.models: dict[str, nn.Module] = {}
        self.others: dict[str, Any] = {
            n: a for n, a in holdings.averages.items() if n in self._owners
        }
        self.averages = list(self.others)
        self.frozen: list[nn.Module] = []
        for name, root in holdings.roots.items():
            self._sort(name, root)

    def _sort(self, name: str, root: nn.Module) -> None:
        copies = [
            prefix for owner, prefix in self._holdings.live.layout.copied_modules if owner == name
        ]
        known = {id(weight) for model in self.models.values() for weight in model.parameters()}
        if self._count(root) and known.issuperset(map(id, root.parameters())):
            return  # a slice of the model, or another wrapper around it
        if count := self._count(root):
            # An average may hold the model that it follows.
            inside = [child for child in root.children() if self._count(child) == count]
            self.models[name] = inside[0] if copies and inside else root
        elif name not in self._owners:
            self.frozen.append(root)
        if name in self._owners and self.models.get(name) is not root:
            self.others[name] = root
            self.averages += [name] if copies else []

    def _count(self, module: nn.Module) -> int:
        return sum(id(parameter) in self._trained for parameter in module.parameters())

    def _model(self) -> nn.Module:
        if len(self.models) == 1:
            return next(iter(self.models.values()))
        container: Any = nn.Module()
        container._modules.update(self.models)
        in_modules = set(map(id, container.parameters()))
        loose = (parameter for key, parameter in self._trained.items() if key not in in_modules)
        container._parameters.update(
            (f"parameter {n}", parameter) for n, parameter in enumerate(loose)
        )
        return container

    def learner(self, replay: TapeReplay, predictor: Predictor) -> ReplayLearner:
        others = self.others | self._holdings.tallies
        average = others.pop(self.averages[0]) if self.averages else None
        calls = [call for tape in replay.tapes for call in (*tape.calls, *tape.tail)]
        drawn = {adapter.key.owner: adapter.generator for call in calls for adapter, _ in call.rng}
        others |= {
            name: generator for name, generator in drawn.items() if name not in global_generators()
        }
        scalers = [scaler for scaler in self._holdings.scalers.values() if scaler.is_enabled()]
        frozen = {
            Key("weights", name, path)
            for name in self.models
            for path, weight in self._holdings.roots[name].named_parameters()
            if not weight.requires_grad
        }
        learner = ReplayLearner(
            self._model(),
            self._optimizers,
            step=replay.step,
            loss=predictor.loss,
            predict=predictor.predict,
            scheduler=list(replay.schedulers),
            scaler=scalers[0] if scalers else None,
            average=average,
            extras={_free_name(n): live for n, live in others.items()} | _numbered(scalers[1:]),
            copy_frozen=not frozen.isdisjoint(self._changed),
        )
        learner.replay = replay
        learner.networks = list(self.models) if len(self.models) > 1 else ()
        learner.on_all_ranks = True
        # The tapes do their own casting. This tells the controls how much rounding to expect.
        learner.autocast = next((dtype for call in calls for _, dtype in call.autocast), None)
        return learner


def _free_name(name: str) -> str:
    return f"{name}'" if name in ("model", "average") else name


def _numbered(scalers: list[torch.amp.GradScaler]) -> dict[str, Any]:
    return {f"scaler {number}": scaler for number, scaler in enumerate(scalers, 2)}
