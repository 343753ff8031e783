"""The roles of an audit whose resume has another layout: other ranks, or another micro-batch."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from trainmem.audit.inside.actions import whole
from trainmem.audit.inside.actions.describe import described
from trainmem.audit.inside.actions.differences import Differences
from trainmem.audit.inside.actions.repair import repair
from trainmem.audit.inside.roles.base import Role
from trainmem.audit.inside.roles.training import Reference
from trainmem.audit.inside.sync.after_load import AfterLoad
from trainmem.launch import plans
from trainmem.launch.events import Compared, GlobalStep, Whole
from trainmem.launch.process.identity import Process
from trainmem.launch.process.store import SnapshotStore
from trainmem.observe.discovery.layout import Layout
from trainmem.observe.discovery.live import Live, global_adapters, surveyed
from trainmem.observe.tracking.lines import Tracer
from trainmem.observe.tracking.records import UpdateRecord
from trainmem.state.carriers import TABLE, Key
from trainmem.state.checksums import checksum
from trainmem.state.optimizers import held_parameters
from trainmem.state.values import local


class _Reporter:
    """Tells the audit what must be the same in any layout."""

    def __init__(self, process: Process) -> None:
        self._send = process.channel.send
        self._updates = process.observer.updates
        self._updates.keeps_rows = True
        self._generators: dict[str, str] = {}
        self._weights: Sequence[Tensor] = ()  # until the first update after the sync point
        self._before: list[float] = []
        self._drawn: list[str] = []

    def at_sync(self, live: Live) -> None:
        modules = live.of_kind("module").values()
        optimizers = live.of_kind("optimizer").values()
        held = {id(p) for optimizer in optimizers for p in held_parameters(optimizer)}
        self._weights = list({id(p): p for p in live.parameters.values() if id(p) in held}.values())
        self._before = whole.projections(self._weights)
        self._generators = _generator_states()
        parts = (part for module in modules for part in module.modules())
        mixes_rows = any(isinstance(part, nn.modules.batchnorm._BatchNorm) for part in parts)
        is_flat = whole.is_flat(live)
        is_shared = is_flat or any(local(weight) is not weight for weight in self._weights)
        entries, in_any_order = whole.additive_entries(live)
        self._send(Whole(entries, in_any_order, self._generators, mixes_rows, is_flat, is_shared))

    def on_update(self, record: UpdateRecord) -> None:
        rows = [row for begun in record.passes if begun.reached for row in begun.rows]
        moved: list[float] = []
        drew: list[str] = []
        if self._generators:
            after = whole.projections(self._weights)
            moved = [now - before for now, before in zip(after, self._before, strict=True)]
            drew = self._drawn
            self._weights, self._generators = (), {}
        self._send(GlobalStep(rows, record.rates, len(record.losses), moved, drew))

    def after_first_backward(self) -> None:
        """What is drawn up to here, dropout for instance, is drawn for the batch in hand."""
        now = _generator_states()
        self._drawn = [name for name, state in self._generators.items() if now.get(name) != state]


def _generator_states() -> dict[str, str]:
    return {name: checksum(adapter.read()) for name, adapter in global_adapters().items()}


class ResizedReference(Reference):
    def __init__(self, process: Process, tracer: Tracer, plan: plans.ReferencePlan) -> None:
        super().__init__(process, tracer, plan)
        self._reporter = _Reporter(process)

    def keeps_in_full(self, key: Key, layout: Layout) -> bool:
        repairs = self.process.launch.options.repair and not self.process.rank
        return repairs and TABLE[key.carrier].is_learned

    def at_sync(self, module: nn.Module | None, inputs: Any) -> Any:
        self._synced_at = self.process.observer.updates.count
        live = surveyed(inputs)
        self.averages.add(live.layout)
        self.put_snapshot("state.pt", live)
        self._reporter.at_sync(live)
        return inputs

    def on_first_backward(self, loss: Any) -> None:
        self._reporter.after_first_backward()

    def on_record(self, record: UpdateRecord) -> None:
        self._reporter.on_update(record)

    def after_update(self, number: int, record: UpdateRecord) -> None:
        """No distance is measured across layouts."""

    def finish(self, updates: int) -> None:
        """Likewise."""


class Resized(Role):
    """The resume. Rank 0's snapshot stands for all that the ranks have in common."""

    def __init__(self, process: Process, tracer: Tracer, plan: plans.ResumingPlan) -> None:
        super().__init__(process, AfterLoad(process, tracer, plan), plan.baseline)
        self._plan = plan
        self._reporter = _Reporter(process)

    @property
    def reference_store(self) -> SnapshotStore:
        return SnapshotStore(self._plan.baseline.folder, 0)

    def at_sync(self, module: nn.Module | None, inputs: Any) -> Any:
        if isinstance(self._plan, plans.RepairPlan):
            repair(self.live(), self.reference, self._plan.repair)
        else:
            self._compare_variables(self.live())
        self._reporter.at_sync(surveyed(inputs))
        return inputs

    def _compare_variables(self, live: Live) -> None:
        """A variable may follow the layout, so it is a suspect only if it is back at its start."""
        differences = Differences(live, self.reference)
        suspects = [
            described(name, keys, differences)
            for name, keys in differences.keys.items()
            if keys[0].owner in live.variables
        ]
        restarted = [s for s in suspects if s.reset and not (s.constant or s.carrier)]
        self.send(Compared(self.outlook(differences).of(restarted)))

    def on_first_backward(self, loss: Any) -> None:
        self._reporter.after_first_backward()

    def on_record(self, record: UpdateRecord) -> None:
        self._reporter.on_update(record)
