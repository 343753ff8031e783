"""Logs checksums of a run at every step, so that two runs can be told apart afterwards."""

import math
import os
import platform
import sys
from collections import defaultdict
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainmem.engines.learner import Learner
from trainmem.errors import InputError
from trainmem.records import log
from trainmem.state.carriers import WIRING
from trainmem.state.checksums import checksum
from trainmem.state.inventory import as_list, numbered
from trainmem.state.modules import ModuleAdapter
from trainmem.state.objects import adapter_for
from trainmem.state.optimizers import OptimizerAdapter, held_parameters, innermost, is_optimizer
from trainmem.state.rng import GENERATORS, generator_adapters, global_generators
from trainmem.state.snapshot import Adapter
from trainmem.state.values import is_data, tensors

_LIBRARIES = (
    "torch",
    "numpy",
    "torchvision",
    "lightning",
    "transformers",
    "accelerate",
    "trainmem",
)
_RESERVED = ("start", "state", "lr")
# These do not move between the end of one update and the step of the next.
_STILL = ("weights", "optimizer", "average", WIRING)
# Reading memory is most of the cost. What a sample of these misses shows in the next weights.
_SAMPLED, _SAMPLE = ("optimizer", "gradients"), 4096  # elements of each tensor


class Recorder:
    """Appends one line a step to the record in `folder`. It never changes the run.

    Args:
        folder: The record. An existing one is continued.
        model: A `torch.nn.Module`, or a `Learner`, which brings all of its parts.
        optimizer: One optimizer, or a list of them.
        scheduler, scaler, average, extras: As for `Learner`.
        settings: Anything else worth comparing later, such as the script's arguments.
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
            optimizer, scheduler, scaler = model.optimizers, model.schedulers, model.scaler
            average, extras = model.average, {**model.extras, **(extras or {})}
            model = model.model
        self.folder, self._model, self._settings = Path(folder), model, dict(settings or {})
        self._optimizers = numbered("optimizer", as_list(optimizer))
        if not isinstance(model, nn.Module) or not all(
            is_optimizer(o) for o in as_list(optimizer) or [None]
        ):
            raise InputError("A Recorder needs a model and its optimizer, or a Learner.")
        self._parts = [("schedule", *named) for named in numbered("scheduler", as_list(scheduler))]
        self._parts += [("scaler", "scaler", scaler), ("average", "average", average)]
        self._parts += [("other", name, part) for name, part in (extras or {}).items()]
        self.folder.mkdir(parents=True, exist_ok=True)
        record = log.read_record(self.folder)  # refuses a foreign one before anything is written
        self._start = 1 + max([*record.starts, *(row["start"] for row in record.rows)], default=0)
        self._last: int | None = None
        self._before: dict[str, str] = {}
        self._hooks = [
            core.register_step_pre_hook(self._before_first_step)
            for _, each in self._optimizers
            for core in innermost(each)
            if isinstance(core, torch.optim.Optimizer)
        ]

    def log(self, step: int, batch: Any = None, /, **values: Any) -> None:
        """Call after each update, with its number and its batch, or list of batches.

        `values` are numbers or text, such as a loss or a label, and become columns.
        """
        if not isinstance(step, Integral) or (self._last is not None and step <= self._last):
            raise InputError(
                f"step must be a whole number that grows with each call, not {step!r}."
            )
        columns = {name: _column(name, value) for name, value in values.items()}
        if self._last is None:
            self._begin()
        state = self._checksums()
        if batch is not None:
            state["data:batch"] = checksum(batch)
        rates = [_rate(g.get("lr")) for _, each in self._optimizers for g in each.param_groups]
        row = {"step": int(step), "start": self._start, **columns, "lr": rates, "state": state}
        log.append(self.folder / log.STEPS, row)
        self._last = int(step)

    def _before_first_step(self, *ignored: Any) -> None:
        """What a load has restored, before the first update blurs it."""
        if not self._before:
            state = self._checksums()
            self._before = {n: value for n, value in state.items() if n.startswith(_STILL)}

    def _begin(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for name in (log.STARTS, log.STEPS):
            log.end_torn_line(self.folder / name)
        start = {"format": log.FORMAT, "start": self._start, "before": self._before}
        log.append(self.folder / log.STARTS, {**start, "settings": self._described()})

    def _checksums(self) -> dict[str, str]:
        names = {id(parameter): name for name, parameter in self._model.named_parameters()}
        adapters: list[Adapter] = [ModuleAdapter(self._model, "model")]
        adapters += [OptimizerAdapter(each, owner, names) for owner, each in self._optimizers]
        adapters += generator_adapters(global_generators())
        groups: dict[str, list[Any]] = defaultdict(list)
        for carrier, owner, part in self._parts:
            if isinstance(part, GENERATORS):
                adapters += generator_adapters({owner: part})
            elif is_data(part) and tensors(part):  # such as a dict of averaged weights
                groups[f"{carrier}:{owner}"].append(part)
            elif part is not None:
                adapters.append(adapter_for(part, carrier, owner))
        for adapter in adapters:
            for key, value in adapter.read().items():
                # A module's plain attributes include frameworks' timers and paths.
                if key.slot not in ("attributes", "initial_lr"):
                    part = _sample(value) if key.carrier in _SAMPLED else value
                    groups[f"{key.carrier}:{key.owner}"].append(part)
        for owner, each in self._optimizers:
            groups[f"{WIRING}:{owner}"].append([names.get(id(p)) for p in held_parameters(each)])
            groups[f"optimizer:{owner}"] += []  # present even while it has no state
        return {name: checksum(values) for name, values in groups.items()}

    def _described(self) -> dict[str, Any]:
        found: dict[str, Any] = {
            "python": platform.python_version(),
            "machine": platform.machine(),
            "device": str(held_parameters(self._optimizers[0][1])[0].device),
            "threads": torch.get_num_threads(),
            "deterministic": torch.are_deterministic_algorithms_enabled(),
            "matmul_precision": torch.get_float32_matmul_precision(),
            "seed": torch.initial_seed(),
            "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED"),
            "model": type(self._model).__name__,
            "model.parameters": sum(p.numel() for p in self._model.parameters()),
        }
        found |= {name: sys.modules[name].__version__ for name in _LIBRARIES if name in sys.modules}
        for owner, each in self._optimizers:
            found[owner] = type(each).__name__
            defaults = getattr(each, "defaults", {})
            for index, group in enumerate(each.param_groups):
                fields = {name: group[name] for name in defaults if name in group}
                fields["lr"] = _rate(group.get("initial_lr", defaults.get("lr")))
                found |= {f"{owner}.param_groups[{index}].{n}": v for n, v in fields.items()}
        for _, owner, part in self._parts:
            if part is not None:
                found[owner] = type(part).__name__
            if isinstance(part, torch.optim.lr_scheduler.LRScheduler):
                fixed = (i for i in vars(part).items() if i[0][0] != "_" and i[0] != "last_epoch")
                found |= {f"{owner}.{name}": value for name, value in fixed if is_data(value)}
        return found | {str(name): value for name, value in self._settings.items()}


def _sample(value: Any) -> Any:
    dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
    if not dense or value.numel() < 2 * _SAMPLE:
        return value
    return value.reshape(-1)[:: (value.numel() // _SAMPLE) | 1]


def _rate(value: Any) -> float | None:
    return None if value is None else float(value)


def _column(name: str, value: Any) -> Any:
    if name in (*_RESERVED, "step"):
        raise InputError(f"The record has a column {name!r} of its own; choose another name.")
    if hasattr(value, "item") and math.prod(value.shape) == 1:
        value = value.item()
    if not isinstance(value, bool | int | float | str | None):
        raise InputError(f"{name} must be one number or text, not a {type(value).__name__}.")
    return None if isinstance(value, float) and not math.isfinite(value) else value
