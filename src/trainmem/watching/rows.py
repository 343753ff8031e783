"""Read each update's row without waiting for a device, and have it written."""

import math
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from trainmem.observe.discovery.access_paths import AccessPath, Scope
from trainmem.observe.discovery.live import Live
from trainmem.records.rows import Row
from trainmem.records.samples import sample_of, slots_sample, weights_sample
from trainmem.state.checksums import checksum
from trainmem.state.divergence import BUFFERS_SAMPLE, RATES_SAMPLE, SLOTS_SAMPLE, WEIGHTS_SAMPLE
from trainmem.state.sampling import spread
from trainmem.state.values import tensors
from trainmem.watching.disk import Disk
from trainmem.watching.moments import OPTIMIZER_STEPS, ROW_INDICES
from trainmem.watching.signs import GradientSample
from trainmem.watching.transfers import Transfer

_MOST_RATES = 8
_MOST_BUFFERS = 6
_MOST_COPIES = 8
_MOST_WAITING = 64  # rows
_LONGEST_DELAY = 1.0  # seconds for which a row may wait; a kill loses those that do


@dataclass
class PendingRow:
    """A row whose numbers may still be on a device."""

    step: int
    start: int
    losses: list[Tensor]
    rates: list[Any]
    samples: dict[str, list[Tensor]] = field(default_factory=dict)
    copies: dict[str, list[Tensor]] = field(default_factory=dict)  # samples, by variable
    generators: dict[str, str] = field(default_factory=dict)
    batch: dict[str, list[Tensor]] = field(default_factory=dict)  # samples, by their source
    indices: str = ""
    signs: dict[str, Any] = field(default_factory=dict)
    gradients: GradientSample | None = None

    def tensors(self) -> list[Tensor]:
        numbers = [n for n in (*self.rates, *self.signs.values()) if isinstance(n, Tensor)]
        numbers += self.gradients.tensors() if self.gradients else []
        groups = (*self.samples.values(), *self.copies.values(), *self.batch.values())
        return [*self.losses, *numbers, *(tensor for group in groups for tensor in group)]


def rates_now(optimizer: Any) -> list[Any]:
    rates = [group.get("lr") for group in optimizer.param_groups[:_MOST_RATES]]
    return [rate.detach().clone() if isinstance(rate, Tensor) else rate for rate in rates]


class Sampler:
    """Knows where the buffers and the copies of the weights are. It keeps none of them alive."""

    def __init__(self) -> None:
        self._buffers: Sequence[tuple[weakref.ref[nn.Module], str]] = []
        self._copies: dict[str, AccessPath] = {}
        self._last: dict[str, str] = {}
        self._looks: Counter[str] = Counter()
        self._changes: Counter[str] = Counter()

    def follow(self, live: Live) -> None:
        parts = (part for module in live.of_kind("module").values() for part in module.modules())
        buffers = [
            (weakref.ref(part), name)
            for part in parts
            for name in sorted(part._buffers.keys() - part._non_persistent_buffers_set)
        ]
        self._buffers = spread(buffers, _MOST_BUFFERS)
        paths = sorted(live.layout.weight_copies & live.variables.keys())[:_MOST_COPIES]
        self._copies = {path: live.variables[path].access_paths[0] for path in paths}

    @property
    def averages(self) -> list[str]:
        """The best weights so far change now and then, and an average at nearly every update."""
        return [path for path, looks in self._looks.items() if 2 * self._changes[path] > looks]

    def fill(self, reading: PendingRow, optimizers: Sequence[Any]) -> None:
        modules = ((module(), name) for module, name in self._buffers)
        buffers = tensors(
            [module._buffers.get(name) for module, name in modules if module is not None]
        )
        reading.samples = {
            WEIGHTS_SAMPLE: weights_sample(optimizers),
            SLOTS_SAMPLE: slots_sample(optimizers),
            BUFFERS_SAMPLE: sample_of(buffers),
        }
        if self._copies:
            scope = Scope(is_light=True, suspended={})
            for path, access_path in self._copies.items():
                reading.copies[path] = sample_of(tensors(scope.get(access_path)))

    def see_copy(self, path: str, sample: str) -> None:
        if path in self._last:
            self._looks[path] += 1
            self._changes[path] += self._last[path] != sample
        self._last[path] = sample


class RowQueue:
    """`on_row` gets each row once its numbers are on the host. The disk's thread runs `write`."""

    def __init__(
        self,
        sampler: Sampler,
        disk: Disk,
        on_row: Callable[[Row], None],
        write: Callable[[list[Row]], None],
    ) -> None:
        self._sampler = sampler
        self._disk = disk
        self._on_row = on_row
        self._write = write
        self._waiting: list[PendingRow] = []
        self._under_way: deque[tuple[Transfer, list[PendingRow]]] = deque()
        self._due = 0.0

    def add(self, reading: PendingRow) -> None:
        self._waiting.append(reading)
        if reading.samples or len(self._waiting) >= _MOST_WAITING or time.monotonic() > self._due:
            self._send()
        if self._under_way:
            self._collect()

    def flush(self, seconds: float) -> None:
        """A device that has hung must not keep the job from ending, so this gives up."""
        deadline = time.monotonic() + seconds
        self._send()
        self._collect()
        while self._under_way and time.monotonic() < deadline and not self._disk.error:
            time.sleep(0.0002)
            self._collect()

    def _send(self) -> None:
        readings, self._waiting = self._waiting, []
        self._due = time.monotonic() + _LONGEST_DELAY
        if readings and not self._disk.is_behind:
            on_their_way = [tensor for reading in readings for tensor in reading.tensors()]
            self._under_way.append((Transfer(on_their_way, self._disk), readings))

    def _collect(self) -> None:
        while self._under_way and self._under_way[0][0].is_done:
            transfer, readings = self._under_way.popleft()
            copies = transfer.copies()
            rows = [self._row_of(reading, copies) for reading in readings]
            self._disk.submit(self._write, rows)
            for row in rows:
                self._on_row(row)

    def _row_of(self, reading: PendingRow, copies: dict[int, Tensor]) -> Row:
        def on_host(values: Sequence[Any]) -> list[Any]:
            return [copies.get(id(value), value) for value in values]

        loss = sum(map(float, on_host(reading.losses))) if reading.losses else math.nan
        rates = [None if rate is None else float(rate) for rate in on_host(reading.rates)]
        state = {name: checksum(on_host(group)) for name, group in reading.samples.items()}
        if reading.samples:
            state |= {**reading.generators, RATES_SAMPLE: checksum(rates)}
        # A resume's loaded checkpoint is such a copy too, so these stay out of the record.
        for path, group in reading.copies.items():
            self._sampler.see_copy(path, checksum(on_host(group)))
        columns = {"loss": loss if math.isfinite(loss) else None}
        for name, number in zip(reading.signs, on_host([*reading.signs.values()]), strict=True):
            if math.isfinite(number := float(number)):
                columns[name] = int(number) if number.is_integer() else number
        if reading.gradients:
            steps = columns.get(OPTIMIZER_STEPS) or reading.step
            columns |= reading.gradients.signs(on_host(reading.gradients.tensors()), steps)
        batch = {name: checksum(on_host(group)) for name, group in reading.batch.items()}
        if reading.indices:
            batch[ROW_INDICES] = reading.indices
        return Row(reading.step, reading.start, rates, state, columns, batch)
