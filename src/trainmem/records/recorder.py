"""Log checksums of a run at every update, so that two runs can be compared afterwards."""

import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainmem import privacy
from trainmem.errors import InputError
from trainmem.learner.learner import Learner
from trainmem.records import log
from trainmem.records.grouping import Grouping
from trainmem.records.rows import Row, RowWriter
from trainmem.records.samples import weights_sample
from trainmem.records.settings import rates_of, settings_of
from trainmem.state.carriers import WIRING
from trainmem.state.checksums import checksums
from trainmem.state.divergence import WEIGHTS_SAMPLE
from trainmem.state.inventory import Inventory, as_list
from trainmem.state.optimizers import innermost, is_optimizer
from trainmem.state.ranks import rank_and_count

_RESERVED = ("start", "state", "lr")
# These do not move between the end of one update and the optimizer step of the next.
_STILL = ("weights", "optimizer", "average", WIRING)


class Recorder:
    """Appends one line a step to the record in `folder`. It never changes the run.

    Checksums cover every element, except that large optimizer and gradient tensors are sampled at
    about 4,096. A difference that the sample misses shows in the weights of the next step. In a
    batch they cover the keys of dicts, the fields of a dataclass, and the tensors and arrays of any
    other object. A tensor whose memory was freed, as FSDP does with gathered weights, counts by its
    dtype and shape.

    Args:
        folder: The record. An existing one is continued. In a process group, give every rank
            the same folder.
        model: A `torch.nn.Module`, or a `Learner`, which brings all of its parts.
        optimizer: One optimizer, or a list of them.
        scheduler: One scheduler, or a list of them.
        scaler: A `GradScaler`.
        average: An average of the weights, such as an `AveragedModel`.
        extras: Further state by name: objects with `state_dict`, and random generators.
        settings: Anything else worth comparing later, such as the script's arguments.

    Example:
        >>> import tempfile, torch, trainmem as tm
        >>> model = torch.nn.Linear(4, 3)
        >>> learner = tm.Learner(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
        >>> folder = tempfile.TemporaryDirectory()
        >>> recorder = tm.Recorder(folder.name, learner)
        >>> recorder.log(1, torch.randn(8, 4), loss=0.7)
        >>> tm.diff(folder.name, folder.name).equal
        True
    """

    def __init__(
        self,
        folder: str | Path,
        model: nn.Module | Learner,
        optimizer: Any = None,
        *,
        scheduler: Any = None,
        scaler: Any = None,
        average: Any = None,
        extras: Mapping[str, Any] | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(model, Learner):
            inventory = model.inventory
        else:
            inventory = Inventory(model, as_list(optimizer), as_list(scheduler), scaler, average)
        has_optimizers = inventory.optimizers and all(map(is_optimizer, inventory.optimizers))
        if not (isinstance(inventory.model, nn.Module) and has_optimizers):
            raise InputError("A Recorder needs a model and its optimizer, or a Learner.")
        self.folder, self._settings = Path(folder), dict(settings or {})
        self._writer = RowWriter(self.folder, *rank_and_count())
        self._writer.folder.mkdir(parents=True, exist_ok=True)
        # This refuses a foreign record before anything is written.
        record = log.read_record(self._writer.folder)
        self._start = 1 + max([*record.starts, *(row["start"] for row in record.rows)], default=0)
        named = {**inventory.extras, **(extras or {})}
        self._inventory = replace(inventory, extras=named, copy_frozen=True)
        readable = {name: _readable(part) for name, part in named.items()}
        self._grouping = Grouping(
            replace(self._inventory, average=_readable(inventory.average), extras=readable)
        )
        self._last: int | None = None
        self._before: dict[str, str] = {}
        self._hooks = [
            core.register_step_pre_hook(self._before_first_step)
            for optimizer in inventory.optimizers
            for core in innermost(optimizer)
            if isinstance(core, torch.optim.Optimizer)
        ]

    def log(self, step: int, batch: Any = None, /, **values: Any) -> None:
        """Append the checksums of the present state. Call it as the last line of each update.

        Args:
            step: The update's number, which grows with each call.
            batch: Its batch, or list of batches.
            **values: Numbers or text, such as a loss or a label, which become columns.
        """
        if not isinstance(step, Integral) or (self._last is not None and step <= self._last):
            raise InputError(
                f"step must be a whole number that grows with each call, not {step!r}."
            )
        columns = {name: _column(name, value) for name, value in values.items()}
        if self._last is None:
            self._begin()
        groups = self._grouping.read()
        if batch is not None:
            groups["data:batch"] = batch
        groups[WEIGHTS_SAMPLE] = weights_sample(self._inventory.optimizers)
        rates = rates_of(self._inventory.optimizers)
        self._writer.write([Row(int(step), self._start, rates, _checksums(groups), columns)])
        self._last = int(step)

    def _before_first_step(self, *ignored: Any) -> None:
        """What a load has restored, before the first update changes it."""
        if not self._before:
            groups = self._grouping.read().items()
            self._before = _checksums({n: value for n, value in groups if n.startswith(_STILL)})

    def _begin(self) -> None:
        for hook in self._hooks:
            hook.remove()
        given = privacy.masked_settings({str(n): v for n, v in self._settings.items()})
        settings = settings_of(self._inventory) | given
        # With `helpers`, the objects inside optimizers and data sources are logged too.
        self._writer.begin(self._start, settings, before=self._before, helpers=True)


def _readable(part: Any) -> Any:
    """An inventory lists what can be written to, and a tuple of tensors cannot."""
    return list(part) if isinstance(part, tuple) else part


def _checksums(groups: Mapping[str, Any]) -> dict[str, str]:
    return dict(zip(groups, checksums(list(groups.values())), strict=True))


def _column(name: str, value: Any) -> Any:
    if name in (*_RESERVED, "step"):
        raise InputError(f"The record has a column {name!r} of its own; choose another name.")
    if hasattr(value, "item") and math.prod(value.shape) == 1:
        value = value.item()
    if not isinstance(value, bool | int | float | str | None):
        raise InputError(f"{name} must be one number or text, not a {type(value).__name__}.")
    if isinstance(value, str):
        return privacy.masked_data(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value
