"""Callbacks for the Hugging Face Trainer: back-flow during training, and the recorder."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]
from transformers import Trainer, TrainerCallback

from trainmem.engines.learner import Learner
from trainmem.engines.live import attributes_restored, is_measuring
from trainmem.errors import InputError, warn
from trainmem.measure.monitor import Monitor
from trainmem.records.recorder import Recorder
from trainmem.state.checksums import checksum
from trainmem.state.optimizers import innermost

_ARGUMENTS = (
    *("seed", "data_seed", "per_device_train_batch_size", "gradient_accumulation_steps"),
    *("lr_scheduler_type", "warmup_steps", "max_steps", "max_grad_norm", "bf16", "fp16"),
    "ignore_data_skip",
)


class MeasureCallback(TrainerCallback):
    """Runs `monitor` after each update, and logs its figures through `trainer.log`.

    The loss is the trainer's `compute_loss`. `options` go to the `Learner`, and replace what is
    read from the trainer: scheduler, scaler, clipping and accumulation.
    """

    def __init__(self, trainer: Any, monitor: Monitor, **options: Any) -> None:
        self.monitor, self._trainer, self._options = monitor, trainer, options

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._learner()  # a mistake should show now, not hours in
        own_step = type(self._trainer).training_step is not Trainer.training_step
        if own_step and "step" not in self._options:
            warn(
                f"{type(self._trainer).__name__} overrides training_step, and the branches run "
                "only its compute_loss; if that trains differently, give MeasureCallback step=."
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.monitor.due(state.global_step):
            with attributes_restored([self._trainer]):  # a compute_loss may collect metrics there
                figures = self.monitor(self._learner(), state.global_step)
            wanted = control.should_log  # `log` clears it, which would cost the run its own entry
            self._trainer.log(figures)
            control.should_log = wanted

    def _loss(self, model: Any, batch: Any) -> Any:
        # The trainer counts the labels itself, and not always as the model would.
        _, items = self._trainer.get_batch_samples(iter([batch]), 1, self._trainer.args.device)
        return self._trainer.compute_loss(model, batch, num_items_in_batch=items)

    def _learner(self) -> Learner:
        trainer, args = self._trainer, self._trainer.args
        if args.world_size > 1 or args.n_gpu > 1:
            raise InputError("MeasureCallback works on one device; measure a checkpoint instead.")
        scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
        found = {
            "scheduler": None if hasattr(scheduler, "patience") else scheduler,
            "scaler": trainer.accelerator.scaler,
        }
        if "step" not in self._options:  # mixed precision is already inside the model's forward
            found["loss"], found["clip"] = self._loss, args.max_grad_norm or None
            found["accumulate"] = args.gradient_accumulation_steps
        optimizer = trainer.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):  # a wrapper of the user's must stay
            optimizer = optimizer.optimizer
        return Learner(trainer.model, optimizer, **{**found, **self._options})


class RecorderCallback(TrainerCallback):
    """Keeps a record in `folder`, by `global_step`. `values(inputs)` gives further columns."""

    def __init__(
        self,
        folder: str | Path,
        *,
        values: Callable[[Any], Mapping[str, Any]] = lambda inputs: {},
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.folder, self.values, self.settings = folder, values, settings
        self._recorder: Recorder | None = None
        self._batches: list[str] = []
        self._columns: Mapping[str, Any] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        settings = {f"args.{name}": getattr(args, name, None) for name in _ARGUMENTS}
        self._recorder = Recorder(
            self.folder,
            parts["model"],
            innermost(parts["optimizer"]),
            scheduler=parts["lr_scheduler"],
            scaler=getattr(parts["optimizer"], "scaler", None),
            settings=settings | dict(self.settings or {}),
        )
        # Callbacks are not shown the batch, but the model is.
        self._hook = parts["model"].register_forward_pre_hook(self._see, with_kwargs=True)

    def _see(self, model: Any, args: Any, inputs: Any) -> None:
        if model.training and not is_measuring():
            self._batches.append(checksum((args, inputs)))
            self._columns = self.values(inputs)

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._recorder is not None:
            self._recorder.log(state.global_step, self._batches or None, **self._columns)
            self._batches = []

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._recorder is not None:
            self._hook.remove()
            self._recorder = None
