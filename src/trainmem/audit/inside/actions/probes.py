"""One lost value, matched against each entry of the checkpoint: by value, and not by name."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainmem.launch.process.store import Snapshot
from trainmem.launch.suspect import Lost
from trainmem.observe.compat.pytorch import shard_of
from trainmem.observe.discovery.live import global_adapters
from trainmem.state.carriers import Key
from trainmem.state.compare import ABSENT, dtype_name, identical, relative_distance, summary
from trainmem.state.digests import Digest
from trainmem.state.values import SEQUENCES, inner_tensors, leaves, local, tensors
from trainmem.stats.tolerances import NEARLY_RIGHT

NamedNumbers = dict[float, list[str]]  # the paths of the state's numbers, by their value
_GLANCE = 1024  # elements, which nearly always show that a tensor is not constant
_BY_CHANCE_DIGITS = 7  # a number with no more may be a setting or a counter
_BY_CHANCE_ITEMS = 3  # likewise for a short list, such as betas or a shape


@dataclass
class Probe:
    key: Key
    right: Any  # the reference's
    resumed: Any
    parameter: Any = None  # the DTensor whose shard it is, if any
    has_right: bool = False
    has_part: bool = False  # something that may or may not stand for it
    namesakes: int = 0  # entries with its name and its value
    has_a_state: bool = False  # of such a generator
    cast: str = ""  # the dtype in which the file has it
    stand_ins: list[str] = field(default_factory=list)  # the entries that equal the resumed value

    @property
    def size(self) -> int:
        return math.prod(self.right.shape) if isinstance(self.right, Tensor | Digest) else 1

    def see(self, path: str, entry: Any, numbers: NamedNumbers) -> None:
        related = self._is_related(path)
        is_namesake = related and _last_name(path) == _last_name(self.key.path)
        entry = self._comparable(entry)
        if _equal(entry, self.right):
            number = _as_number(entry)
            is_number = isinstance(number, int | float)
            owners = numbers.get(number, []) if is_number else []
            # However long a number is, it may be another's, as the last loss is the best one.
            if not is_number and is_distinctive(self.right):
                self.has_right = True
            elif is_namesake:
                # Adam's counts are all named `step`, so it takes one entry more than those.
                self.namesakes += 1
                self.has_right |= self.namesakes > self._others_with_my_name(owners)
                self.has_part = True
            elif "param_groups" not in path:  # it may be this one under another name, or another
                self.has_part |= _last_word(path) not in map(_last_word, owners)
        elif _is_cast(entry, self.right) and (related or is_distinctive(entry)):
            self.cast = dtype_name(entry)
        elif isinstance(entry, Tensor | np.ndarray) and not isinstance(self.right, Tensor | Digest):
            self.has_part |= any(identical(entry, leaf) for leaf in leaves(self.right))
        elif related and isinstance(entry, int | float) and isinstance(self.right, int | float):
            self.has_part = True  # a counter may be saved before it is raised
        self.has_a_state |= self.key.carrier == "rng" and _has_the_form_of(entry, self.right)
        if isinstance(entry, Tensor) and isinstance(self.resumed, Tensor):
            fits = entry.shape == local(self.resumed).shape
            entry = entry.to(self.resumed.dtype) if fits else entry  # as a load does
        if _equal(entry, self.resumed) and (is_namesake or is_distinctive(entry)):
            self.stand_ins.append(summary(entry) if isinstance(entry, int | float) else "")

    def answer(self, snapshot: Snapshot, read_all: bool, is_loaded: bool) -> Lost | None:
        """Once it has seen every entry.

        `read_all` says that no part of the files was left out, and `is_loaded` that the resume was
        seen to give this value's object a state.
        """
        if self.has_right:
            dtype = _rounded_to(self.resumed, self.right)
            return Lost("cast by the load", dtype) if dtype else Lost("not set")
        if self.key.carrier in ("weights", "buffers") and self._is_the_average(snapshot):
            return Lost("the average")
        if self.stand_ins and _is_rearranged(self.resumed, self.right):
            return Lost("rearranged")
        stood_in = len(self.stand_ins) > self._rightful_owners(snapshot)
        if self.cast and (stood_in or not self.stand_ins):
            return Lost("cast by the save", self.cast)
        if stood_in:
            return Lost("another value", self.stand_ins[0])
        if self.has_a_state and is_loaded:
            return Lost("another value")
        if read_all and not self.has_part and not self._is_nearly_right():
            return Lost("absent")
        return None

    def _is_related(self, path: str) -> bool:
        """For values that could match by chance, the last words of the two names must agree too."""
        in_groups = self.key.name.startswith("param_groups") == ("param_groups" in path)
        return in_groups and _last_word(self.key.path) == _last_word(path)

    def _others_with_my_name(self, paths: list[str]) -> int:
        """Without the entries of dicts, since the dict that was saved may still be about."""
        others = (path for path in paths if path != self.key.path and not path.endswith("]"))
        return sum(_last_name(path) == _last_name(self.key.path) for path in others)

    def _comparable(self, entry: Any) -> Any:
        """A number that was saved as a tensor, an array as a tensor, or this rank's part of one."""
        is_array = isinstance(entry, np.ndarray) and entry.dtype.kind in "biuf"
        if is_array and isinstance(self.right, Tensor):
            entry = torch.as_tensor(entry.copy() if entry.dtype.isnative else entry.tolist())
        if not isinstance(entry, Tensor):
            return entry
        if isinstance(self.right, int | float):
            return _as_number(entry)
        sharded = hasattr(self.parameter, "placements")
        if sharded and local(entry) is entry and entry.shape == self.parameter.shape:
            return shard_of(entry, self.parameter)
        return local(entry)

    def _is_the_average(self, snapshot: Snapshot) -> bool:
        if not (isinstance(self.resumed, Tensor) and is_distinctive(self.resumed)):
            return False
        averages = tensors([v for key, v in snapshot.values.items() if key.carrier == "average"])
        fitting = (tensor for tensor in averages if tensor.shape == local(self.resumed).shape)
        is_cast_weight = bool(_rounded_to(self.resumed, self.right))
        return not is_cast_weight and any(_rounded_to(self.resumed, tensor) for tensor in fitting)

    def _is_nearly_right(self) -> bool:
        # A few draws hardly change a generator's state, and each load of a global one is seen.
        if self.size == 1 or self.stand_ins or self.key.owner in global_adapters():
            return False
        return (relative_distance(self.right, self.resumed) or 1) < NEARLY_RIGHT

    def _rightful_owners(self, snapshot: Snapshot) -> int:
        """How many entries equal the resumed value only because the weights do."""
        resumed = self.resumed
        is_weight = self.key.carrier == "weights" and not self.cast
        if is_weight or not (isinstance(resumed, Tensor) and is_distinctive(resumed)):
            return 0
        weights = [value for key, value in snapshot.values.items() if key.carrier == "weights"]
        fitting = (weight for weight in weights if weight.shape == local(resumed).shape)
        alike = (w.to(resumed.dtype) if isinstance(w, Tensor) else w for w in fitting)
        return sum(identical(weight, resumed) for weight in alike)


def named_numbers(snapshot: Snapshot) -> NamedNumbers:
    numbers = ((key.path, _as_number(value)) for key, value in snapshot.values.items())
    paths: NamedNumbers = {}
    for path, number in numbers:
        if isinstance(number, int | float):
            paths.setdefault(number, []).append(path)
    return paths


def is_packed(value: Any) -> bool:
    """A quantised tensor, for instance, which a file may hold in any other form."""
    return isinstance(value, Tensor) and bool(inner_tensors(local(value)))


def is_distinctive(value: Any) -> bool:
    """Would an equal value in the file be more than chance? Counters and zeros are everywhere."""
    if isinstance(value, Digest):
        return True
    if isinstance(value, Tensor | np.ndarray):
        flat: Any = (local(value).to_dense() if isinstance(value, Tensor) else value).reshape(-1)
        if len(flat) == 1:
            return is_distinctive(flat.tolist()[0])
        return bool((flat[:_GLANCE] != flat[:1]).any() or (flat != flat[:1]).any())
    if isinstance(value, (Mapping, *SEQUENCES)):
        items = list(leaves(value))
        return len(items) > _BY_CHANCE_ITEMS or any(map(is_distinctive, items))
    return isinstance(value, int | float) and len(repr(value).strip("-0.")) > _BY_CHANCE_DIGITS


def _equal(entry: Any, value: Any) -> bool:
    lazy = isinstance(entry, Mapping) and not isinstance(value, Mapping)
    return value is not ABSENT and not lazy and identical(entry, value)


def _has_the_form_of(entry: Any, state: Any) -> bool:
    def shapes(value: Any) -> list[Any]:
        return [getattr(leaf, "shape", None) for leaf in islice(leaves(value), _GLANCE)]

    return isinstance(entry, (Tensor, *SEQUENCES)) and shapes(entry) == shapes(state)


def _is_cast(value: Any, original: Any) -> bool:
    """Is `value` what `original` becomes in a narrower dtype, also if widened again?"""
    if not (isinstance(value, Tensor) and isinstance(original, Tensor)):
        return False
    floats = value.is_floating_point() and original.is_floating_point()
    recast = floats and value.dtype != original.dtype and value.shape == original.shape
    return recast and identical(original.to(value.dtype), value)


def _is_rearranged(resumed: Any, right: Any) -> bool:
    """Does it hold the right numbers in other places, as after a permutation?"""
    if not (isinstance(resumed, Tensor) and isinstance(right, Tensor) and right.numel() > 1):
        return False
    if right.layout is not torch.strided or not right.is_floating_point():
        return False
    return identical(*(local(side).cpu().flatten().sort().values for side in (resumed, right)))


def _rounded_to(resumed: Any, right: Any) -> str:
    """The dtype that the right value went through to become the resumed one, if any."""
    if isinstance(resumed, Tensor) and isinstance(right, Tensor) and right.is_floating_point():
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            if identical(right.to(dtype).to(resumed.dtype), resumed):
                return str(dtype).removeprefix("torch.")
    return ""


def _last_name(path: str) -> str:
    return "".join(re.findall(r"[A-Za-z_]\w*", path)[-1:]).strip("_").lower()


def _last_word(name: str) -> str:
    return "".join(re.findall(r"[a-z]+", name.lower())[-1:])


def _as_number(value: Any) -> Any:
    if isinstance(value, Tensor) and value.numel() == 1:
        return local(value).item()
    return value.item() if isinstance(value, np.number) else value
