"""How far the resumed run is from the reference, in weights and in predictions on one batch."""

import math
import statistics
from collections import deque
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from trainmem.launch.events import DamageMeasured
from trainmem.launch.process.identity import Process
from trainmem.launch.process.store import SMALL, SnapshotStore, size_of
from trainmem.observe.discovery.kinds import is_plain
from trainmem.observe.tracking.records import UpdateRecord
from trainmem.privacy import error_text
from trainmem.state import distances
from trainmem.state.compare import distance
from trainmem.state.in_place import write_into
from trainmem.state.storage import Place
from trainmem.state.values import copied, local, tensors

_ORDINARY = 5  # the size of an ordinary update is the median over the reference's first updates
_MOST_OUTPUTS = 2**22  # numbers of a prediction that are compared, in whole rows
_LAST_OPERATIONS = 30  # of the loss, among which to look for a softmax


class WeightSnapshots:
    """Keeps the weights after a few updates: the first five, every power of two, and the last."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self.classifies = False
        self._is_large = False
        self._inputs: Any = None
        self._model: nn.Module | None = None
        self._weights: list[Tensor] = []
        self._buffers: list[tuple[nn.Module, str]] = []

    def begin(self, module: nn.Module | None, inputs: Any) -> None:
        self._model = module
        self._inputs = Place("cpu").copy(inputs) if is_plain(inputs) else None

    def see_loss(self, loss: Any) -> None:
        """Outputs are logits if a softmax or a likelihood is among the loss's last operations."""
        nodes = deque(tensor.grad_fn for tensor in tensors(loss))
        for _ in range(_LAST_OPERATIONS):
            if nodes and (node := nodes.popleft()) is not None:
                self.classifies |= node.name().startswith(("NllLoss", "LogSoftmax"))
                nodes.extend(parent for parent, _ in node.next_functions if parent is not None)

    def see_update(self, number: int, record: UpdateRecord, last: int | None) -> None:
        if number == 1:
            models = [m for m in record.trained() if next(m.parameters(), None) is not None]
            # On several ranks a forward pass may be a collective. And a model that is called in
            # pieces has no one call that gives the predictions.
            if models != [self._model] or self.process.world_size > 1:
                self._model = None
            self._weights = record.tensors()[0]
            if not set(map(id, self._weights)) & {id(p) for m in models for p in m.parameters()}:
                self._model = None  # it computes with copies of the weights that are stepped
            self._buffers = [(m, n) for m in models for n, _ in m.named_buffers()]
            self._is_large = size_of(self._weights) > SMALL
        usual = number <= _ORDINARY or number.bit_count() == 1
        if number == last or (number <= 2 if self._is_large else usual):
            self.keep(number)

    def _tensors(self) -> list[Tensor]:
        return [*self._weights, *(module.get_buffer(name) for module, name in self._buffers)]

    def keep(self, number: int) -> None:
        self.process.output.put(f"weights-{number}.pt", self._tensors(), pooled_as="weights")

    def keep_inputs(self) -> None:
        self.process.output.put("inputs.pt", self._inputs)

    def report_damage(self, reference: SnapshotStore, updates: int) -> None:
        """Overwrites the model, so it is the last thing that the process does."""
        try:
            self.keep(updates)
            self.process.channel.send(self._damage(reference))
        except Exception as error:  # the verdict does not depend on this figure
            self.process.channel.note(
                f"The distance between the runs was not measured: {error_text(error)}"
            )

    def _damage(self, reference: SnapshotStore) -> DamageMeasured:
        resumed = self.process.output
        numbers = _numbers(reference)
        inputs = reference.get("inputs.pt")
        curve = [
            {"index": number - 1, **self._distance((reference, number), (resumed, number), inputs)}
            for number in sorted(set(numbers) & set(_numbers(resumed)))
        ]
        early = [
            self._distance((reference, before), (reference, after), inputs)
            for before, after in pairwise(numbers)
            if after == before + 1 and after <= _ORDINARY
        ]
        ordinary = {}
        for measure in ("weights", "predictions"):
            sizes = [size for step in early if (size := step[measure])]  # a skipped one has none
            ordinary[measure] = statistics.median(sizes) if sizes else None
        metric = "total variation" if self.classifies else "root mean square"
        return DamageMeasured(curve, ordinary, metric)

    def _distance(
        self, first: tuple[SnapshotStore, int], second: tuple[SnapshotStore, int], inputs: Any
    ) -> dict[str, float | None]:
        """The squares of the ranks' distances in weights add up to that of the whole model."""
        pair = [
            store.get(f"weights-{number}.pt", pooled_as="weights")
            for store, number in (first, second)
        ]
        shapes = [local(tensor).shape for tensor in self._tensors()]
        if any([tensor.shape for tensor in snapshot] != shapes for snapshot in pair):
            return {"weights": None, "predictions": None}
        squares = sum(
            (distance(a, b) or 0.0) ** 2 / self._copies(live)
            for live, a, b in zip(self._weights, *pair, strict=False)
        )
        outputs = [self._predict(snapshot, inputs) for snapshot in pair]
        gap = None
        if all(output is not None for output in outputs):
            kind, metric = ("logits", "tv") if self.classifies else ("values", "rms")
            responses = (distances.as_response(output, kind) for output in outputs)
            gap = float(distances.METRICS[metric](*responses).mean())
        return {"weights": math.sqrt(squares), "predictions": gap}

    def _copies(self, weight: Any) -> float:
        """How many ranks hold each of its elements."""
        shards = 1
        for axis, placement in enumerate(getattr(weight, "placements", ())):
            shards *= 1 if placement.is_replicate() else weight.device_mesh.size(axis)
        return self.process.world_size / shards

    def _predict(self, snapshot: list[Tensor], inputs: Any) -> Any:
        if self._model is None or inputs is None:
            return None
        for live, value in zip(self._tensors(), snapshot, strict=True):
            write_into(live, value)
        torch.clear_autocast_cache()
        torch.manual_seed(0)  # for a model that samples even in eval mode
        args, kwargs = copied(inputs)
        try:
            with torch.no_grad():
                output = self._model.eval()(*args, **kwargs)
        except Exception as error:  # a model need not work outside its loop
            self.process.channel.log(f"The model gave no predictions: {error_text(error)}")
            return None
        floats = [t for t in tensors(output) if t.is_floating_point() and t.ndim]
        # Beyond (batch, position, class) the classes' axis is anyone's guess.
        if not floats or (self.classifies and floats[0].ndim not in (2, 3)):
            return None
        # On the CPU: a device has no room for several float64 copies of a batch's logits.
        rows = floats[0].reshape(-1, floats[0].shape[-1] if floats[0].ndim > 1 else 1)
        return rows[: max(1, _MOST_OUTPUTS // rows.shape[1])].cpu().double()


def _numbers(store: SnapshotStore) -> list[int]:
    return sorted(int(name[len("weights-") : -len(".pt")]) for name in store.names("weights-*.pt"))
