"""The roles of runs that resume from the checkpoint."""

from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import nn

from trainmem.observe.discovery.live import TORCH_GENERATOR, Live
from trainmem.observe.tracking.records import UpdateRecord
from trainmem.script.actions.batches import swapped
from trainmem.script.actions.damage import WeightSnapshots
from trainmem.script.actions.loop_counters import LoopCounters
from trainmem.script.actions.repair import compare, repair, suspect_of
from trainmem.script.actions.replay import Replayer
from trainmem.script.actions.snapshots import Snapshot
from trainmem.script.actions.stage import explain
from trainmem.script.events import Compared, Repaired
from trainmem.script.protocol import Line, Suspect
from trainmem.script.roles.base import Role, agreeing_generators
from trainmem.state.rng import global_generators, reseed


class Resume(Role):
    """The resume as it is: compared with the reference, and not changed."""

    def prepare(self) -> None:
        self._weights = WeightSnapshots(self.process)

    def at_sync(self, module: nn.Module | None, inputs: Any) -> Any:
        self.follow_averages()
        self.send(Compared(compare(self.live(), self.reference)))
        self._weights.begin(module, inputs)
        return inputs

    def on_first_backward(self, loss: Any) -> None:
        self._weights.see_loss(loss)

    def after_update(self, number: int, record: UpdateRecord) -> None:
        self._weights.see_update(number, record, self.plan.limit)

    def finish(self, updates: int) -> None:
        self._weights.keep(updates)
        self.send(self._weights.damage(self.store(self.plan.reference)))


class Repair(Role):
    """A resume with some suspects put back. Under noise it also replays the gradients."""

    def prepare(self) -> None:
        self.replay = Replayer(self.process) if self.plan.replay else None
        self._counters: LoopCounters | None = None
        self._in_step: set[str] | None = None

    def _repair(self, live: Live, snapshot: Snapshot) -> list[Suspect]:
        look_up = (
            partial(explain, self.checkpoints, self._in_step is not None)
            if self.plan.checkpoint
            else None
        )
        return repair(live, snapshot, self.plan.repair, look_up)

    def on_line(self, frame: FrameType, line: Line) -> None:
        if not self.plan.repair:
            return
        if self.is_merge_line(line) and (snapshot := self.store(self.plan.details).get("merge.pt")):
            self.send(Repaired(self._repair(self.live(), snapshot)))
            self._in_step = agreeing_generators(snapshot)
            self.batches.on_fresh_loader = self._before_shuffle
        self._counters = self._counters or LoopCounters(self._loop_counters())
        self._counters.on_line(frame)

    def _loop_counters(self) -> dict[tuple[str, str], tuple[str, int]]:
        layout = self.reference.layout
        access_paths = {entry.path: entry.access_paths[0] for entry in layout.of_kind("variable")}
        return {
            (access_path[0], access_path[1][1]): (suspect, value)
            for key, value in self.reference.values.items()
            if type(value) is int and (suspect := suspect_of(key, layout)) in self.plan.repair
            if len(access_path := access_paths.get(key.owner, ())) == 2
        }

    def _before_shuffle(self) -> None:
        """A sampler draws its order at the first fetch. A framework may have built the loader's
        iterator, and so drawn its seed, before the merge line in one run and after it in the other.
        """
        name, state = f"rng:{TORCH_GENERATOR}", self.store(self.plan.details).get("shuffle.pt")
        if (
            name in self.plan.repair
            and state is not None
            and not state.equal(torch.get_rng_state())
        ):
            torch.set_rng_state(state)
            self.send(Repaired([], [name]))

    def at_sync(self, module: nn.Module | None, inputs: Any) -> Any:
        self.batches.on_fresh_loader = None
        live = self.live()
        self.follow_averages()
        if self.plan.repair:
            counters = self._counters.repaired if self._counters else []
            self.send(Repaired(self._repair(live, self.reference), counters))
        else:
            self.send(Compared(compare(live, self.reference)))
        if self.batches.needed:
            in_step = (
                agreeing_generators(self.reference) if self._in_step is None else self._in_step
            )
            self.batches.begin(live.layout, in_step)
        if self.plan.redraw is not None:
            reseed(global_generators().values(), self.plan.redraw + self.process.rank)
        return swapped(inputs, live.replaced) if live.replaced else inputs
