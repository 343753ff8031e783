"""The recorder as a Lightning callback."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback

from trainmem.records.recorder import Recorder
from trainmem.state.checksums import checksum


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
