"""Lightning callbacks: back-flow during training, and the recorder."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback

from trainmem.engines.learner import Learner
from trainmem.errors import InputError
from trainmem.measure.monitor import Monitor
from trainmem.records.recorder import Recorder
from trainmem.state.checksums import checksum

_AUTOCAST = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


class MeasureCallback(Callback):
    """Runs `monitor` after each update, and logs its figures to the trainer's loggers.

    The loss is the module's `training_step`. `options` go to the `Learner`, and replace what is
    read from the trainer: schedulers, scaler, precision, clipping and accumulation.
    """

    def __init__(self, monitor: Monitor, **options: Any) -> None:
        self.monitor, self._options, self._seen = monitor, options, 0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._seen = trainer.global_step
        self._learner(trainer, pl_module)  # a mistake should show now, not hours in

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        updated, self._seen = trainer.global_step > self._seen, trainer.global_step
        if updated and self.monitor.due(trainer.global_step):
            with _unlogged(pl_module):
                figures = self.monitor(self._learner(trainer, pl_module), trainer.global_step)
            for logger in trainer.loggers:
                logger.log_metrics(figures, step=trainer.global_step)

    def _learner(self, trainer: Any, module: Any) -> Learner:
        if trainer.world_size > 1:
            raise InputError("MeasureCallback works in one process; measure a checkpoint instead.")
        by_value = trainer.gradient_clip_val and trainer.gradient_clip_algorithm == "value"
        if (by_value or not module.automatic_optimization) and "step" not in self._options:
            raise InputError(
                "With manual optimization or clipping by value, give MeasureCallback step=."
            )
        each_step = [
            c for c in trainer.lr_scheduler_configs if (c.interval, c.frequency) == ("step", 1)
        ]
        found = {
            "scheduler": [config.scheduler for config in each_step if not config.reduce_on_plateau],
            "scaler": getattr(trainer.precision_plugin, "scaler", None),
        }
        if "step" not in self._options:
            found["loss"], found["clip"] = _training_loss, trainer.gradient_clip_val or None
            found["accumulate"] = trainer.accumulate_grad_batches
            found["autocast"] = _AUTOCAST.get(trainer.precision)
        return Learner(module, trainer.optimizers, **{**found, **self._options})


def _training_loss(module: Any, batch: Any) -> Any:
    takes_index = module.training_step.__code__.co_argcount != 2
    output = module.training_step(batch, 0) if takes_index else module.training_step(batch)
    return output["loss"] if isinstance(output, Mapping) else output


@contextmanager
def _unlogged(module: Any) -> Iterator[None]:
    """The branches' losses must stay out of the real run's logs."""
    module.log = module.log_dict = lambda *arguments, **named: None
    try:
        yield
    finally:
        del module.log, module.log_dict


class RecorderCallback(Callback):
    """Keeps a record in `folder`, by `global_step`. `values(batch)` gives further columns."""

    def __init__(
        self,
        folder: str | Path,
        *,
        values: Callable[[Any], Mapping[str, Any]] = lambda batch: {},
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.folder, self.values, self.settings = folder, values, settings
        self._recorder: Recorder | None = None
        self._batches: list[str] = []
        self._logged = 0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._logged, self._batches = trainer.global_step, []
        if trainer.is_global_zero:
            self._recorder = Recorder(
                self.folder,
                pl_module,
                trainer.optimizers,
                scheduler=[config.scheduler for config in trainer.lr_scheduler_configs],
                scaler=getattr(trainer.precision_plugin, "scaler", None),
                settings={**pl_module.hparams, **(self.settings or {})},
            )

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._recorder is None:
            return
        self._batches.append(checksum(batch))
        if trainer.global_step > self._logged:
            self._recorder.log(trainer.global_step, self._batches, **self.values(batch))
            self._logged, self._batches = trainer.global_step, []
