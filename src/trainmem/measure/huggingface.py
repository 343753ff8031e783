"""Back-flow during training, as a callback of the Hugging Face Trainer."""

from typing import Any

from transformers import TrainerCallback

from trainmem.engines.learner import Learner
from trainmem.errors import InputError
from trainmem.measure.monitor import Monitor
from trainmem.state.optimizers import innermost


class MeasureCallback(TrainerCallback):
    """Runs `monitor` after each update, and logs its figures through `trainer.log`.

    The loss is the trainer's `compute_loss`. `options` go to the `Learner`, and replace what is
    read from the trainer: scheduler, scaler, clipping and accumulation.
    """

    def __init__(self, trainer: Any, monitor: Monitor, **options: Any) -> None:
        self.monitor, self._trainer, self._options = monitor, trainer, options

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._learner()  # a mistake should show now, not hours in

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.monitor.due(state.global_step):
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
        return Learner(trainer.model, innermost(trainer.optimizer), **{**found, **self._options})
