"""Which calls are a save, wherever its bytes go, and when it is written."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from trainmem.observe.discovery.access_paths import attributes
from trainmem.observe.discovery.contents import contents_of
from trainmem.observe.listener import Listener
from trainmem.observe.places import SavePoint
from trainmem.observe.tracking.thread import TrainingThread
from trainmem.observe.tracking.updates import UpdateTracker
from trainmem.state.optimizers import held_parameters
from trainmem.state.values import local


class SaveCalls:
    """Tells the listener of a save before its first byte is written, and again after its last."""

    def __init__(self, thread: TrainingThread, updates: UpdateTracker, listener: Listener) -> None:
        self._thread = thread
        self._updates = updates
        self._listener = listener
        self.under_way: set[object] = set()  # the saves that are known not to be written yet
        self._futures: set[object] = set()  # those of them that report their own end
        self._writing_threads: set[int] = set()
        self._latest: SavePoint | None = None  # of the last save that the listener was told of
        self._awaits_whole_save = False  # to be written
        self._asked: SavePoint | None = None  # where a module's state was last asked for
        self.routine_updates = 0  # in a row before that, at which it was asked for too
        self._hinted: SavePoint | None = None  # where something last looked like a save
        self._hint_was_written = True

    @property
    def _here(self) -> SavePoint:
        return SavePoint(self._updates.count, self._updates.passes)

    def was_asked_in(self, update: int) -> bool:
        """For a module's state, and not merely as an average asks for it at every update."""
        return self._asked is not None and self._asked.update == update and not self.routine_updates

    def on_module_state(self) -> None:
        last_update = self._asked.update if self._asked else 0
        if last_update != self._updates.count:
            is_next = last_update == self._updates.count - 1
            self.routine_updates = self.routine_updates + 1 if is_next else 0
        self._asked = self._here

    def on_optimizer_state(self) -> None:
        self._hint(is_whole=True)

    def on_hand_off(self) -> None:
        """The thread or the process that gets a module's state may write it."""
        if self._here == self._asked and not self.routine_updates:
            self._hint(is_whole=False)

    def _hint(self, *, is_whole: bool) -> None:
        """What comes at every update, and is never written, is logging or an average."""
        here = self._here
        if here == self._hinted:
            if here == self._latest:
                self._begin(is_whole=is_whole)
            return
        follows_a_hint = self._hinted is not None and here.update <= self._hinted.update + 1
        is_routine = follows_a_hint and not self._hint_was_written
        self._hinted = here
        self._hint_was_written = False
        if not is_routine:
            self._begin(is_whole=is_whole)

    def _begin(self, *, is_whole: bool) -> None:
        """Between two updates a script may export weights, step a scheduler, and then save all."""
        is_known = self._here == self._latest and (self._awaits_whole_save or not is_whole)
        if self._updates.count and not is_known:
            self._latest = self._here
            self._awaits_whole_save = is_whole
            self._listener.before_save(self._latest, is_whole)

    def writing(self, keyword: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Around a call such as `torch.save(content, destination)`, on any thread."""
        thread_id = threading.get_ident()
        if thread_id in self._writing_threads or self._thread.nesting.in_observer:
            return original(*args, **kwargs)  # a part of a larger save, or our own file
        written = self._before_writing(keyword, args, kwargs)
        try:
            self._writing_threads.add(thread_id)
            if not self._thread.is_current():
                self.under_way.add(thread_id)
            result = original(*args, **kwargs)
        finally:
            self._writing_threads.discard(thread_id)
            self.under_way.discard(thread_id)
        written()
        return result

    def writing_arrays(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Around `numpy.savez`, whose destination comes first."""
        destination = args[0] if args else kwargs.get("file")
        content = [*args[1:], *kwargs.values()]
        return self.writing("", lambda *_: original(*args, **kwargs), content, destination)

    def writing_later(self, keyword: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Around `torch.distributed.checkpoint.async_save`, which returns a future."""
        written = self._before_writing(keyword, args, kwargs)
        try:
            self._futures.add(starting := object())
            answer = original(*args, **kwargs)
            with self._thread.unobserved():
                self._await(getattr(answer, "upload_completion", answer), written)
        finally:
            self._futures.discard(starting)
        return answer

    def _await(self, future: Any, written: Callable[[], None]) -> None:
        def on_done(_: Any) -> None:
            if not future.cancelled() and future.exception() is None:
                written()
            self._futures.discard(future)
            self.under_way.discard(future)

        self._futures.add(future)
        self.under_way.add(future)
        future.add_done_callback(on_done)

    def _before_writing(self, keyword: str, args: Any, kwargs: Any) -> Callable[[], None]:
        """Returns what to call once the content is written."""
        point = None
        if self._thread.in_this_process and not self._thread.finished:
            with self._thread.unobserved():
                point = self._save_of(args[0] if args else next(iter(kwargs.values()), None))
        destination = args[1] if len(args) > 1 else kwargs.get(keyword)
        if destination is None:  # a writer of torch.distributed.checkpoint has its folder
            destination = getattr(kwargs.get("storage_writer"), "__dict__", {}).get("path")

        def written() -> None:
            if point and not self._thread.finished:
                with self._thread.unobserved():
                    self._awaits_whole_save = False
                    self._listener.after_save(point, destination)

        return written

    def _save_of(self, content: Any) -> SavePoint | None:
        """The save that a write belongs to, which it may begin."""
        if self._thread.is_current():
            here = self._here
            is_announced = here == self._hinted or (
                here == self._asked and not self.routine_updates
            )
            if here != self._latest and (is_announced or self._is_mostly_weights(content)):
                self._begin(is_whole=here == self._hinted)
            if here != self._latest:
                return None
        elif self._futures or self._writing_threads:
            return None  # it is a part of a larger save, whose own end counts
        # Any other thread writes what was last handed over.
        self._hint_was_written = True
        return self._latest

    def _is_mostly_weights(self, content: Any) -> bool:
        leaves = contents_of(content)
        if any(map(self._holds_an_optimizer, leaves)):
            return True
        tensors = [leaf for leaf in leaves if issubclass(type(leaf), Tensor) and not leaf.is_nested]
        tensors += [leaf for leaf in leaves if type(leaf) is np.ndarray]
        fitting = sum(hasattr(type(leaf), "zero_grad") for leaf in leaves)  # modules and optimizers
        others = len(tensors)
        if tensors:
            held = [weight for o in self._updates.optimizers for weight in held_parameters(o)]
            shapes = {tensor.shape for weight in held for tensor in (weight, local(weight))}
            others = sum(tensor.shape not in shapes for tensor in tensors)
            fitting += len(tensors) - others
        return fitting > 0 and fitting >= others

    def _holds_an_optimizer(self, leaf: Any) -> bool:
        """As a trainer does that is pickled whole."""
        parts = set(map(id, list(attributes(leaf).values())))
        return not parts.isdisjoint(map(id, self._updates.optimizers))
