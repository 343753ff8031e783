"""What the advice has to know of a DataLoader: which cure works depends on it."""

from dataclasses import dataclass
from typing import Any

from trainmem.launch.events import Loader
from trainmem.launch.process.identity import Process
from trainmem.observe.compat.pytorch import dataset_of, has_workers, keeps_workers, progress_of
from trainmem.observe.discovery.live import global_adapters
from trainmem.state.checksums import checksum


@dataclass
class _Epoch:
    began_after: int  # updates
    has_workers: bool
    keeps_workers: bool


class LoaderFacts:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._epochs: dict[int, _Epoch] = {}  # the last one, by the id of its data set
        self._draws: dict[int, bool] = {}  # likewise

    def fetch(self, original: Any, iterator: Any) -> Any:
        if not self._process.observer.thread.is_current():
            return original(iterator)
        yielded, _ = progress_of(iterator)
        dataset = id(dataset_of(iterator))
        if not yielded:
            updates = self._process.observer.updates.count
            self._epochs[dataset] = _Epoch(updates, has_workers(iterator), keeps_workers(iterator))
        # The first fetch also shuffles, so the second shows what preparing a batch does.
        if yielded != 1 or dataset in self._draws:
            return original(iterator)
        before = self._generators()
        batch = original(iterator)
        self._draws[dataset] = self._generators() != before
        return batch

    def of(self, dataset: Any) -> Loader | None:
        if (epoch := self._epochs.get(id(dataset))) is None:
            return None
        in_mid_epoch = epoch.began_after != self._process.observer.updates.count
        draws = self._draws.get(id(dataset), False)
        return Loader(in_mid_epoch, epoch.has_workers, epoch.keeps_workers, draws)

    def _generators(self) -> str:
        return checksum([adapter.read() for adapter in global_adapters().values()])
