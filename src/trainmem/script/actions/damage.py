"""How far the resumed run is from the reference, in weights and in predictions on one batch."""

import math
import statistics
from collections import deque
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainmem.script.actions.snapshots import load, store
from trainmem.script.discovery.walk import is_plain
from trainmem.script.tracking.updates import Row
from trainmem.state import distances
from trainmem.state.values import copied, tensors

_ORDINARY = 5  # the size of an ordinary update is the median over the reference's first rows
_LARGE = 2**28  # bytes of weights, beyond which fewer marks are kept


class Marks:
    """Keeps the weights after a few updates: the first five, every power of two, and the last."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.classifies = False
        self._inputs: Any = None
        self._model: nn.Module | None = None
        self._weights: list[Tensor] = []
        self._buffers: list[tuple[nn.Module, str]] = []

    def begin(self, module: nn.Module | None, inputs: Any) -> None:
        self._model = module
        self._inputs = copied(inputs) if is_plain(inputs) else None

    def see_loss(self, loss: Any) -> None:
        """Outputs are logits if a softmax or a likelihood is among the loss's last operations."""
        nodes = deque(tensor.grad_fn for tensor in tensors(loss))
        for _ in range(30):
            if nodes and (node := nodes.popleft()) is not None:
                self.classifies |= node.name().startswith(("NllLoss", "LogSoftmax"))
                nodes.extend(parent for parent, _ in node.next_functions if parent is not None)

    def see_row(self, number: int, row: Row, last: int | None) -> None:
        if number == 1:
            models = [m for m in row.trained() if next(m.parameters(), None) is not None]
            if models != [self._model]:
                self._model = None  # called in pieces, so no one call gives the predictions
            own = [p for model in models for p in model.parameters()]
            self._weights = list({id(p): p for p in own}.values()) or row.tensors()[0]
            self._buffers = [(m, n) for m in models for n, _ in m.named_buffers()]
        large = sum(weight.nbytes for weight in self._weights) > _LARGE
        usual = number <= _ORDINARY or number.bit_count() == 1
        if number == last or (number <= 2 if large else usual):
            self.keep(number)

    def _tensors(self) -> list[Tensor]:
        return [*self._weights, *(module.get_buffer(name) for module, name in self._buffers)]

    def keep(self, number: int) -> None:
        store(self.folder, f"mark-{number}.pt", [tensor.detach() for tensor in self._tensors()])

    def keep_inputs(self) -> None:
        store(self.folder, "inputs.pt", self._inputs)

    def damage(self, reference: str) -> dict[str, Any]:
        """Overwrites the model, so it is the last thing that the process does."""
        theirs, ours = _numbers(reference), _numbers(self.folder)
        inputs = load(reference, "inputs.pt")
        curve = [
            {"row": n, **self._distance((reference, n), (self.folder, n), inputs)}
            for n in theirs
            if n in ours
        ]
        early = [
            self._distance((reference, before), (reference, after), inputs)
            for before, after in pairwise(theirs)
            if after == before + 1 and after <= _ORDINARY
        ]
        ordinary = {}
        for measure in ("weights", "predictions"):
            sizes = [size for each in early if (size := each[measure])]  # a skipped one has none
            ordinary[measure] = statistics.median(sizes) if sizes else None
        metric = "total variation" if self.classifies else "root mean square"
        return {"curve": curve, "ordinary": ordinary, "metric": metric}

    def _distance(
        self, first: tuple[str, int], second: tuple[str, int], inputs: Any
    ) -> dict[str, float | None]:
        pair = [load(folder, f"mark-{number}.pt") for folder, number in (first, second)]
        if any([t.shape for t in mark] != [t.shape for t in self._tensors()] for mark in pair):
            return {"weights": None, "predictions": None}
        weights = zip(*(mark[: len(self._weights)] for mark in pair), strict=True)
        squares = sum(float((a.double() - b.double()).square().sum()) for a, b in weights)
        ours, theirs = (self._predict(mark, inputs) for mark in pair)
        if ours is None or theirs is None:
            gap = None
        elif self.classifies:
            gap = float(distances.tv(ours.softmax(-1), theirs.softmax(-1)).mean())
        else:
            gap = float((ours - theirs).square().mean().sqrt())
        return {"weights": math.sqrt(squares), "predictions": gap}

    def _predict(self, mark: list[Tensor], inputs: Any) -> Tensor | None:
        if self._model is None or inputs is None:
            return None
        for live, value in zip(self._tensors(), mark, strict=True):
            live.data.copy_(value)
        torch.clear_autocast_cache()
        torch.manual_seed(0)  # for a model that samples even in eval mode
        args, kwargs = copied(inputs)
        try:
            with torch.no_grad():
                output = self._model.eval()(*args, **kwargs)
        except Exception:  # a model need not work outside its loop
            return None
        found = [t for t in tensors(output) if t.is_floating_point() and t.ndim]
        # Beyond (batch, position, class) the classes' axis is anyone's guess.
        if not found or (self.classifies and found[0].ndim not in (2, 3)):
            return None
        return found[0].double()


def _numbers(folder: str) -> list[int]:
    return sorted(int(path.stem.removeprefix("mark-")) for path in Path(folder).glob("mark-*.pt"))
