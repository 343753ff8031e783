"""The private names of torch's DataLoader by which it is put at a place."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, dataloader

InProcess = dataloader._SingleProcessDataLoaderIter
WithWorkers = dataloader._MultiProcessingDataLoaderIter


def is_stock(loader: Any) -> bool:
    """Does it use torch's own iterators?"""
    owners = (kind for kind in type(loader).__mro__ if "_get_iterator" in vars(kind))
    return next(owners) is DataLoader


def running_iterator(loader: Any) -> Any:
    """The one that holds its persistent workers, or None."""
    return loader._iterator


def stop_workers(loader: Any, iterator: Any) -> None:
    if isinstance(iterator, WithWorkers):
        iterator._shutdown_workers()
    loader._iterator = None


def rebuild(iterator: Any, loader: Any) -> Any:
    """Begin anew in the very iterator that the script holds."""
    iterator.__init__(loader)
    if loader.persistent_workers:
        loader._iterator = iterator
    return iterator


def settle_seed(iterator: Any, seed: int) -> int:
    """The workers' seed: this one, or else, for 0, the one that it has just drawn."""
    iterator._base_seed = seed or iterator._base_seed
    return int(iterator._base_seed)


def indices_of(iterator: Any) -> Iterator[Any]:
    return iterator._sampler_iter


def set_indices(iterator: Any, indices: Iterator[Any]) -> None:
    iterator._sampler_iter = indices


def set_yielded(iterator: Any, batches: int) -> None:
    iterator._num_yielded = batches


def pass_the_turn(iterator: Any, worker: int) -> None:
    """Before its first task: have this worker get it."""
    deque(islice(iterator._worker_queue_idx_cycle, worker), maxlen=0)


def await_tasks(iterator: Any) -> None:
    """Take in the batches that a map-style loader's workers have under way, as a fetch would."""
    while iterator is not None and iterator._tasks_outstanding and not iterator._shutdown:
        task, data = iterator._get_data()
        iterator._tasks_outstanding -= 1
        iterator._task_info[task] += (data,)
