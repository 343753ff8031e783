"""What each kind of run does where the runs meet: at the join, and at the next training pass."""

import shutil
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from trainmem.script.actions.batches import Batches, swapped
from trainmem.script.actions.snapshots import (
    Snapshot,
    compare,
    load,
    repair,
    starting_checksums,
    store,
    suspect_of,
)
from trainmem.script.discovery.access_paths import Scope
from trainmem.script.discovery.layout import survey
from trainmem.script.discovery.live import TORCH_GENERATOR, Live, global_adapters
from trainmem.script.process.channel import Channel
from trainmem.script.protocol import Plan
from trainmem.script.tracking.lines import Counters
from trainmem.script.tracking.updates import Averages
from trainmem.state.compare import identical


class Meeting:
    def __init__(self, plan: Plan, channel: Channel, batches: Batches) -> None:
        self.plan, self.channel, self.batches = plan, channel, batches
        self.averages = Averages()
        self._at_start: dict[str, str] = {}
        self._reference: Any = None
        self._counters: Counters | None = None
        self._in_step: set[str] | None = None

    @property
    def is_reference(self) -> bool:
        return self.plan.reference is None

    @property
    def reference(self) -> Snapshot:
        # Not loaded at start-up: it may name the script's own classes.
        self._reference = self._reference or load(self.plan.reference, "state.pt")
        return self._reference

    def at_start(self) -> None:
        if self.is_reference:
            scope = Scope()
            self._at_start = starting_checksums(Live(survey(scope), scope))

    def on_line(self, frame: FrameType, place: list[Any]) -> None:
        if place == self.plan.join:
            self._at_join()
        if self.plan.repair:
            self._counters = self._counters or Counters(self._loop_counters())
            self._counters.on_line(frame)

    def _loop_counters(self) -> dict[tuple[str, str], tuple[str, int]]:
        layout = self.reference.layout
        routes = {entry.path: entry.routes[0] for entry in layout.of_kind("variable")}
        return {
            (route[0], route[1][1]): (suspect, value)
            for key, value in self.reference.values.items()
            if type(value) is int and (suspect := suspect_of(key, layout)) in self.plan.repair
            if len(route := routes.get(key.owner, ())) == 2
        }

    def _at_join(self) -> None:
        live = Live(self.reference.layout, Scope())
        self.batches.on_fresh_loader = self._before_shuffle
        if not self.plan.resuming:
            snapshot = Snapshot(live.layout, live.read(), self.reference.at_start)
            store(self.plan.out, "join.pt", snapshot)
        elif snapshot := load(self.plan.repeat, "join.pt"):
            self.channel.send("repaired", differences=repair(live, snapshot, self.plan.repair))
            self._in_step = _agreeing_generators(snapshot)

    def _before_shuffle(self) -> None:
        """A sampler draws its order at the first fetch. A framework may have built the loader's
        iterator, and so drawn its seed, before the join in one run and after it in the other."""
        self.batches.on_fresh_loader = None
        if not self.plan.resuming:
            store(self.plan.out, "shuffle.pt", torch.get_rng_state())
        elif f"rng:{TORCH_GENERATOR}" in self.plan.repair:
            state = load(self.plan.repeat, "shuffle.pt")
            if state is not None and not torch.equal(state, torch.get_rng_state()):
                torch.set_rng_state(state)
                self.channel.send("repaired", differences=[], others=[f"rng:{TORCH_GENERATOR}"])

    def at_anchor(self, inputs: Any) -> Any:
        """Returns the inputs that the pass is to run on."""
        self.batches.on_fresh_loader = None
        scope = Scope()
        if self.is_reference:
            self._keep(scope, inputs)
            return inputs
        live = Live(self.reference.layout, scope)
        self.averages = Averages(load(self.plan.reference, "averages.pt"))
        if self.plan.repair:
            self.channel.send(
                "repaired",
                differences=repair(live, self.reference, self.plan.repair),
                others=self._counters.repaired if self._counters else [],
            )
        else:
            self.channel.send("compared", differences=compare(live, self.reference))
        if self.batches.needed:
            agreeing = self._in_step
            if agreeing is None:
                agreeing = _agreeing_generators(self.reference)
            self.batches.begin(live.layout, agreeing)
        return swapped(inputs, live.replaced) if live.replaced else inputs

    def _keep(self, scope: Scope, inputs: Any) -> None:
        shutil.copytree(self.plan.dir, Path(self.plan.out, "checkpoint"), symlinks=True)
        live = Live(survey(scope, inputs), scope)
        store(self.plan.out, "state.pt", Snapshot(live.layout, live.read(), self._at_start))
        self.averages.add(live.layout)
        self._keep_averages()
        self.averages.checksums(set(), saved=False)
        loaders = live.of_kind("loader").items()
        names = [path for path, loader in loaders if loader.dataset is self.batches.last_dataset]
        self.channel.send("source", path=", ".join(names[:1] or sorted(live.layout.batch)[:3]))

    def after_row(self, number: int) -> None:
        """An average may be created late, so the reference looks again, ever more rarely."""
        if self.is_reference and number.bit_count() == 1 and number > 1:
            self.averages.add(survey(Scope()))
            self._keep_averages()

    def _keep_averages(self) -> None:
        store(self.plan.out, "averages.pt", self.averages.routes)


def _agreeing_generators(snapshot: Snapshot) -> set[str]:
    return {
        name
        for name, adapter in global_adapters().items()
        if identical(adapter.read()[adapter.key], snapshot.values.get(adapter.key))
    }
