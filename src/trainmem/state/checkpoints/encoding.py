"""Nested values as JSON beside a flat set of tensors, so that no pickle is needed."""

import base64
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainmem.state.checkpoints.sharding import is_dtensor, is_sharded, sharding_of
from trainmem.state.compare import dtype_name
from trainmem.state.optimizers import _Reference
from trainmem.state.values import has_data, local

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "Size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}


class Unencodable(TypeError):
    pass


class Encoder:
    """`parameters` maps the id of a live parameter to its name, for values that point at one."""

    def __init__(self, parameters: Mapping[int, str]) -> None:
        self.parameters = parameters
        self.tensors: dict[str, Tensor] = {}

    def __call__(self, value: Any) -> Any:
        kind = type(value).__name__
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, Tensor | np.ndarray | np.generic):
            return self._array(value)
        if isinstance(value, Mapping):
            pairs = [[self._key(key), self(item)] for key, item in value.items()]
            return [kind if kind in _MAPPINGS else "dict", pairs]
        if isinstance(value, deque):
            return ["deque", [self(item) for item in value], value.maxlen]
        if isinstance(value, list | tuple | set):
            base = kind if kind in _SEQUENCES else "tuple" if isinstance(value, tuple) else "list"
            return [base, [self(item) for item in value]]
        if isinstance(value, bytes):
            return ["bytes", base64.b64encode(value).decode()]
        if isinstance(value, _Reference) and id(value()) in self.parameters:
            return ["reference", self.parameters[id(value())]]
        raise Unencodable(kind)

    def _key(self, key: Any) -> Any:
        return ["parameter", self.parameters[id(key)]] if id(key) in self.parameters else self(key)

    def _array(self, value: Any) -> Any:
        name = str(len(self.tensors))
        if isinstance(value, Tensor) and not has_data(value):  # such as a view that FSDP has freed
            return ["meta", dtype_name(value), list(local(value).shape)]
        if isinstance(value, Tensor):
            if is_sharded(value) and not is_dtensor(value):
                raise Unencodable(type(value).__name__)
            dense = local(value).detach().to_dense()
            self.tensors[name] = dense.to("cpu", copy=True, memory_format=torch.contiguous_format)
            return ["tensor", name, str(value.device), value.is_sparse, sharding_of(value)]
        if value.dtype.kind not in "biufc":
            raise Unencodable(f"NumPy array of {value.dtype}")
        self.tensors[name] = torch.from_numpy(np.array(value, order="C"))
        return ["array" if isinstance(value, np.ndarray) else "scalar", name]


def decode(
    tree: Any, tensor: Callable[[str, str, Any], Tensor], parameter: Callable[[str], Any] = str
) -> Any:
    """`tensor(name, device, sharding)` and `parameter(name)` supply what the tree points at."""
    if not isinstance(tree, list):
        return tree
    kind, content, *rest = tree

    def inner(item: Any) -> Any:
        return decode(item, tensor, parameter)

    def stored(device: str, sparse: bool, sharding: Any = None) -> Tensor:
        dense = tensor(content, device, sharding)
        return dense.to_sparse() if sparse else dense

    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({inner(key): inner(item) for key, item in content})
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](list(map(inner, content)))
    readers: dict[str, Callable[[], Any]] = {
        "deque": lambda: deque(map(inner, content), rest[0]),
        "bytes": lambda: base64.b64decode(content),
        "parameter": lambda: parameter(content),
        "reference": lambda: _Reference(p) if isinstance(p := parameter(content), Tensor) else p,
        "tensor": lambda: stored(*rest),
        "meta": lambda: torch.empty(rest[0], dtype=vars(torch)[content], device="meta"),
        "array": lambda: tensor(content, "", None).numpy(),
        "scalar": lambda: tensor(content, "", None).numpy()[()],
    }
    return readers[kind]()
