"""The recorder as a callback of the Hugging Face Trainer."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from trainmem.records.recorder import Recorder
from trainmem.state.checksums import checksum
from trainmem.state.optimizers import innermost

_ARGUMENTS = (
    *("seed", "data_seed", "per_device_train_batch_size", "gradient_accumulation_steps"),
    *("lr_scheduler_type", "warmup_steps", "max_steps", "max_grad_norm", "bf16", "fp16"),
    "ignore_data_skip",
)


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
        if not state.is_world_process_zero:
            return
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
        if model.training:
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
