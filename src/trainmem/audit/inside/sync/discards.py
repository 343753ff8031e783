"""A backward pass whose gradients are dropped is a warm-up, if the reference makes none."""

from trainmem.launch.events import Discarded
from trainmem.launch.process.channel import Channel
from trainmem.observe.tracking.updates import UpdateTracker


class Discards:
    """Reports each such pass between the sync point and the next step."""

    def __init__(self, updates: UpdateTracker, channel: Channel) -> None:
        self._updates = updates
        self._channel = channel
        self._is_over = False
        self._last_pass: Discarded | None = None
        self._clearings = 0  # at that pass

    def before_backward(self) -> None:
        if self._is_over:
            return
        updates = self._updates
        if self._last_pass and (updates.clearings > self._clearings or self._has_no_gradients()):
            self._channel.send(self._last_pass)
        self._last_pass = Discarded(updates.module_calls)
        self._clearings = updates.clearings

    def stop(self) -> None:
        self._is_over = True

    def _has_no_gradients(self) -> bool:
        """Ask the model: after a load with assign=True its optimizer holds other tensors."""
        weights, _ = self._updates.record.tensors()
        return bool(weights) and all(weight.grad is None for weight in weights)
