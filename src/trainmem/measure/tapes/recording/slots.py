"""Which of the script's tensors came from the state, and which are data."""

import random
import weakref
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from torch import Tensor

from trainmem.measure.tapes.calls import Constant, RecordedCall, Slot, wrapped
from trainmem.measure.tapes.containers import held_tensors
from trainmem.measure.tapes.recording.attributes import Attributes
from trainmem.measure.tapes.recording.holdings import Holdings
from trainmem.state.values import has_data, local, map_leaves

STATE = 0  # the group of all tensors that share memory with the state
_MOST_EVALUATED = 2**30  # bytes of an evaluation's batches
_LATEST = 16  # of those always stay, since a loss may yet turn out to use them


@dataclass
class Known:
    tensor: "weakref.ref[Tensor]"
    slot: int
    live: bool  # it depends on the state
    learned: bool = False  # on more of it than a counter
    resizes: bool = False  # and so does its shape
    loaded: tuple[int, int] | None = None  # for data: in which segment, and at which version
    constant: Constant | None = None


class Slots:
    def __init__(self, holdings: Holdings, attributes: Attributes) -> None:
        self._holdings = holdings
        self._attributes = attributes
        self._known: dict[int, Known] = {}
        self._numbers = count(1)
        self.groups: dict[int, int] = {}  # by slot; tensors of one group share their memory
        self.segment = 0
        self.strays: set[int] = set()  # slots of data that has a graph, so is no data at all
        self._evaluated: list[list[RecordedCall]] = []  # the loads of each pass
        self._random = random.Random(0)
        self._evaluated_bytes = 0

    def known(self, tensor: Tensor) -> Known | None:
        known = self._known.get(id(tensor))
        return known if known and known.tensor() is tensor else None

    def is_state(self, tensor: Tensor) -> bool:
        return self._holdings.is_state(tensor) or self._attributes.held(tensor) is not None

    def is_live(self, tensor: Tensor) -> bool:
        known = self.known(tensor)
        return bool(known and known.live) or tensor.requires_grad or self.is_state(tensor)

    def is_learned(self, tensor: Tensor) -> bool:
        if known := self.known(tensor):
            return known.learned
        return tensor.is_floating_point() and self.is_live(tensor)

    def group(self, tensor: Tensor) -> int:
        known = self.known(tensor)
        return STATE if known is None or self.is_state(tensor) else self.groups[known.slot]

    def template(self, value: Any, call: RecordedCall, loads: list[RecordedCall]) -> Any:
        """`value` with a placeholder for each tensor. `loads` gets the calls that load its data."""

        def placeholder(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return self._placeholder(leaf, call, loads)
            if isinstance(leaf, np.ndarray):
                return leaf.copy()
            if held_tensors(leaf):
                return wrapped(leaf, lambda fields: map_leaves(placeholder, fields))
            return leaf

        return map_leaves(placeholder, value)

    def _placeholder(self, tensor: Tensor, call: RecordedCall, loads: list[RecordedCall]) -> Any:
        known = self.known(tensor)
        # What is being stored in an attribute is there already.
        held = None if call.name == "store" else self._attributes.held(tensor)
        if held or self._holdings.is_state(tensor):
            self._holdings.touch(tensor)
            return held or tensor
        if known is None or not (known.live or known.loaded == (self.segment, _version(tensor))):
            known = self._load(tensor, known, call, loads)
        call.reads.append(known.slot)
        return Slot(known.slot)

    def _load(
        self, tensor: Tensor, before: Known | None, call: RecordedCall, loads: list[RecordedCall]
    ) -> Known:
        unchanged = before and before.loaded and before.loaded[1] == _version(tensor)
        constant = before.constant if before and unchanged and not tensor.is_inference() else None
        if constant is None:
            value = tensor.detach().to("cpu", copy=True)
            constant = Constant(value, tensor.device, tensor.requires_grad)
        known = self.add(tensor, None, live=tensor.requires_grad)
        known.loaded = (self.segment, _version(tensor))
        known.constant = constant
        if tensor.grad_fn is not None:
            self.strays.add(known.slot)
        loads.append(
            RecordedCall(
                "data",
                "data",
                None,
                ((), {}),
                call.location,
                results=[known.slot],
                constant=constant,
            )
        )
        return known

    def add(self, tensor: Tensor, group: int | None, *, live: bool = True) -> Known:
        key = id(tensor)

        def forget(reference: Any) -> None:
            if key in self._known and self._known[key].tensor is reference:
                del self._known[key]

        known = self._known[key] = Known(weakref.ref(tensor, forget), next(self._numbers), live)
        self.groups[known.slot] = known.slot if group is None else group
        return known

    def add_results(
        self, call: RecordedCall, inputs: list[Tensor], results: list[Tensor]
    ) -> list[Known]:
        groups = {_storage(tensor): self.group(tensor) for tensor in inputs}
        groups.pop(0, None)
        added = []
        for tensor in results:
            if self._holdings.is_state(tensor):
                call.results.append(None)
                continue
            is_gradient = call.name == "grad" and call.function.__name__ == "__get__"
            group = self.group(inputs[0]) if is_gradient else groups.get(_storage(tensor))
            added.append(self.add(tensor, group))
            call.results.append(added[-1].slot)
        return added

    def note_evaluated(self, loads: list[RecordedCall]) -> None:
        """So that a whole validation set is never kept."""
        self._evaluated.append(loads)
        self._evaluated_bytes += _size(loads)
        while self._evaluated_bytes > _MOST_EVALUATED and len(self._evaluated) > _LATEST:
            # Not the oldest, or a validation set that is sorted by class would lose whole classes.
            dropped = self._evaluated.pop(self._random.randrange(len(self._evaluated) - _LATEST))
            self._evaluated_bytes -= _size(dropped)
            for call in dropped:
                call.constant = None

    def next_segment(self) -> None:
        self.segment += 1
        self._evaluated.clear()
        self._evaluated_bytes = 0

    def clear(self) -> None:
        self._known.clear()


def _size(loads: list[RecordedCall]) -> int:
    return sum(call.constant.value.nbytes for call in loads if call.constant)


def _version(tensor: Tensor) -> int:
    return -1 if tensor.is_inference() else tensor._version


def _storage(tensor: Tensor) -> int:
    """0 if it cannot be told."""
    shard = local(tensor)
    if type(shard).__torch_dispatch__ is not Tensor.__torch_dispatch__ or shard.is_sparse:
        return 0
    try:
        return shard.untyped_storage().data_ptr() if has_data(shard) else 0
    except (NotImplementedError, RuntimeError):  # inside `vmap`, or another layout
        return 0
