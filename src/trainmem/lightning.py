"""Lightning callbacks: back-flow during training, and the recorder."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from trainmem.errors import InputError, require, warn

require("lightning", "lightning")

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.model_helpers import is_overridden

from trainmem.learner.batches import default_predict
from trainmem.learner.learner import UNSET, Learner, OnBatch, given_options
from trainmem.measure.monitor import Monitor
from trainmem.records.recorder import Recorder
from trainmem.report.text import listed
from trainmem.state.checksums import checksum

__all__ = ["MeasureCallback", "RecorderCallback"]

_AUTOCAST = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}
# The default step calls none of these. The first replace a part of it; the others mostly log.
_REPLACING = ("optimizer_step", "backward", "configure_gradient_clipping", "lr_scheduler_step")
_BESIDE = (
    *("on_before_backward", "on_after_backward", "on_before_optimizer_step"),
    *("on_before_zero_grad", "optimizer_zero_grad", "on_train_batch_start", "on_train_batch_end"),
)


class MeasureCallback(Callback):
    """Runs `monitor` after each update, and logs its figures to the trainer's loggers.

    The loss is the module's `training_step`. The schedulers, scaler, precision, clipping and
    accumulation are read from the trainer. The keywords go to the `Learner`, and replace those.

    `training_step` runs after the batch transfer hooks, with `self.log` and the loggers muted. A
    `loss`, `predict` or `step` of yours gets the batches as the histories give them. Without
    `step`, a module that overrides `optimizer_step`, `backward`, `configure_gradient_clipping` or
    `lr_scheduler_step` is refused.

    Args:
        monitor: What to measure, and how often.
        loss: `loss(model, batch)`, a scalar.
        predict: `predict(model, batch)`, of shape (..., classes).
        outputs: What `predict` gives: "logits", "probabilities" or "values".
        scheduler: One scheduler, or a list of them.
        scaler: A `GradScaler`.
        average: An average of the weights, such as an `AveragedModel`.
        extras: Further state by name.
        clip: The largest gradient norm, or None for no clipping.
        accumulate: Batches in one update.
        autocast: The dtype that the loss is computed in.
        step: `step(model, batch)`, which replaces the whole default step.
        snapshots: Where branches wait: "device", "cpu" or "disk".
        copy_frozen: Put frozen weights in snapshots.
        optimizer_factory: Builds a new optimizer for the model, for a reset.
        data: A stateful source of batches.
        data_factory: Builds a new source.

    Example:
        >>> import torch, trainmem as tm
        >>> from trainmem.lightning import MeasureCallback
        >>> rows = torch.utils.data.TensorDataset(torch.randn(400, 4), torch.randint(3, (400,)))
        >>> monitor = tm.Monitor(tm.histories.rows(rows), [torch.randn(32, 4)], every=100)
        >>> callbacks = [MeasureCallback(monitor)]
    """

    def __init__(
        self,
        monitor: Monitor,
        *,
        loss: OnBatch | None = UNSET,
        predict: OnBatch | None = UNSET,
        outputs: str = UNSET,
        scheduler: Any = UNSET,
        scaler: Any = UNSET,
        average: Any = UNSET,
        extras: Mapping[str, Any] | None = UNSET,
        clip: float | None = UNSET,
        accumulate: int = UNSET,
        autocast: Any = UNSET,
        step: OnBatch | None = UNSET,
        snapshots: str = UNSET,
        copy_frozen: bool = UNSET,
        optimizer_factory: Any = UNSET,
        data: Any = UNSET,
        data_factory: Callable[[], Any] | None = UNSET,
    ) -> None:
        self.monitor, self._options, self._seen = monitor, given_options(locals()), 0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._seen = trainer.global_step
        self._learner(trainer, pl_module)  # a mistake should show now, not hours in
        if "step" not in self._options and (skipped := _overridden(pl_module, _BESIDE)):
            warn(
                f"The branches do not run the module's {skipped}; if that changes the training, "
                "give MeasureCallback step=."
            )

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
        if "step" not in self._options and (replaced := _overridden(module, _REPLACING)):
            raise InputError(
                f"{type(module).__name__} overrides {replaced}, which the branches cannot run "
                "outside the trainer; give MeasureCallback step=, a function of the module and a "
                "batch that makes the same update."
            )
        each_step = [
            c for c in trainer.lr_scheduler_configs if (c.interval, c.frequency) == ("step", 1)
        ]
        arguments = {
            "scheduler": [config.scheduler for config in each_step if not config.reduce_on_plateau],
            "scaler": getattr(trainer.precision_plugin, "scaler", None),
            "predict": _predict,
        }
        if "step" not in self._options:
            arguments["loss"], arguments["clip"] = _training_loss, trainer.gradient_clip_val or None
            arguments["accumulate"] = trainer.accumulate_grad_batches
            arguments["autocast"] = _AUTOCAST.get(trainer.precision)
        return Learner(module, trainer.optimizers, **{**arguments, **self._options})


def _overridden(module: Any, hooks: tuple[str, ...]) -> str:
    return listed(hook for hook in hooks if is_overridden(hook, module, LightningModule))


@contextmanager
def _as_in_the_trainer(module: Any, batch: Any) -> Iterator[Any]:
    """Yield the batch after the precision's cast and the batch transfer hooks."""
    trainer, stage = module.trainer, module.trainer.state.stage
    if not torch.is_grad_enabled():  # the probe; hooks augment only while `trainer.training`
        trainer.state.stage = RunningStage.VALIDATING
    plugin = trainer.precision_plugin
    try:
        batch = module._on_before_batch_transfer(plugin.convert_input(batch), dataloader_idx=0)
        batch = trainer.strategy.batch_to_device(batch, dataloader_idx=0)
        with plugin.forward_context() if trainer.precision.endswith("-true") else nullcontext():
            yield batch
    finally:
        trainer.state.stage = stage


def _predict(module: Any, batch: Any) -> Any:
    with _as_in_the_trainer(module, batch) as batch:
        return default_predict(module, batch)


def _training_loss(module: Any, batch: Any) -> Any:
    takes_index = module.training_step.__code__.co_argcount != 2
    with _as_in_the_trainer(module, batch) as batch:
        output = module.training_step(batch, 0) if takes_index else module.training_step(batch)
    return output["loss"] if isinstance(output, Mapping) else output


@contextmanager
def _unlogged(module: Any) -> Iterator[None]:
    """The branches' losses must stay out of the real run's logs."""
    trainer, loggers = module.trainer, module.trainer.loggers
    module.log = module.log_dict = lambda *arguments, **named: None
    trainer.loggers = [DummyLogger() for _ in loggers]
    try:
        yield
    finally:
        trainer.loggers = loggers
        del module.log, module.log_dict


class RecorderCallback(Callback):
    """Keeps a record on every rank, by `global_step`.

    Args:
        folder: The record. An existing one is continued.
        values: A function of the batch that gives further columns, as a dict.
        settings: Anything else worth comparing later, such as the script's arguments.

    Example:
        >>> from trainmem.lightning import RecorderCallback
        >>> callbacks = [RecorderCallback("record")]
    """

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
