"""Sort the contents of anyone's checkpoint into carriers.

A file holds no live objects. So this goes by the shape of PyTorch's state dicts, and then by
the usual words in their keys.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from trainmem import privacy
from trainmem.state.carriers import WIRING
from trainmem.state.checkpoints.on_demand import is_tensor, unloaded
from trainmem.state.checkpoints.reader import Checkpoint
from trainmem.state.checkpoints.state_file import SavedState
from trainmem.state.values import unresolved

Contents = dict[str, tuple[str, Any]]  # by path: the carrier, and the value or a `StoredTensor`
_Entries = Iterator[tuple[str, str, Any]]  # the carrier, the path and the value

_WORDS = {
    "average": {"ema", "swa", "average", "averaged", "averaging", "avg", "shadow"},
    "rng": {"rng", "random", "generator"},
    "scaler": {"scaler"},
    "schedule": {"scheduler", "schedulers", "sched", "lr"},
    "optimizer": {"optimizer", "optimizers", "optim", "opt"},
    "data": {"data", "loader", "dataloader", "sampler", "position", "batch"},
    "gradients": {"grad", "grads", "gradients"},
}
_SETTINGS = {"args", "config", "cfg", "hparams", "hyper"}
_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


def contents_of(checkpoint: Checkpoint) -> Contents:
    contents: Contents = {}
    by_file = checkpoint.content if checkpoint.path.is_dir() else {}
    settings = {id(value) for name, value in by_file.items() if name.lower().endswith(".json")}
    for name, part in checkpoint.parts().items():
        known = "other" if id(part) in settings else _by_words(name.rpartition("/")[2], part)
        for carrier, path, value in _sorted(part, name, known):
            while path in contents:  # as for {"a.b": 1, "a": {"b": 2}}
                path += "'"
            contents[path] = carrier, value
    return contents


def helper_paths(checkpoint: Checkpoint) -> list[str]:
    saved = (pair for pair in checkpoint.parts().items() if isinstance(pair[1], SavedState))
    return [_joined(name, key.path) for name, state in saved for key in state.helper_keys]


def is_optimizer_state(value: Mapping[Any, Any]) -> bool:
    return "state" in value and "param_groups" in value


def is_scheduler_state(value: Mapping[Any, Any]) -> bool:
    """A script may also keep a `last_epoch` of its own, beside its model and optimizer."""
    if "last_epoch" not in value:
        return False
    return "_last_lr" in value or "base_lrs" in value or not _holds_tensors(value)


def is_model_state(value: Any) -> bool:
    if not isinstance(value := unresolved(value), Mapping):
        return False
    named = [item for key, item in unloaded(value).items() if not str(key).endswith("_extra_state")]
    return all(map(is_tensor, named)) and any(item.dtype.is_floating_point for item in named)


def _holds_tensors(value: Any) -> bool:
    if isinstance(value := unresolved(value), Mapping):
        value = list(unloaded(value).values())
    if isinstance(value, list | tuple):
        return any(map(_holds_tensors, value))
    return is_tensor(value) or isinstance(value, nn.Module)


def _joined(path: str, key: Any) -> str:
    if isinstance(key, int):
        return f"{path}[{key}]"
    # By parts, so that a name still matches its twin under a wrapper's prefix.
    if re.fullmatch(r"[\w./\[\]-]*", str(key)):
        name = privacy.without_odd_names(f".{key}")
    else:
        name = f".{privacy.stand_in(str(key))}"
    return f"{path}{name}".lstrip(".")


def _sorted(value: Any, path: str, carrier: str | None) -> _Entries:
    value = unresolved(value)
    if isinstance(value, nn.Module) or (hasattr(type(value), "state_dict") and not callable(value)):
        value = value.state_dict()  # a whole object, from a pickle that was allowed
    if isinstance(value, SavedState):
        yield from ((key.carrier, _joined(path, key.path), item) for key, item in value.items())
    elif isinstance(value, Mapping):
        yield from _sorted_mapping(unloaded(value), path, carrier)
    elif isinstance(value, list | tuple) and _has_parts(value, carrier):
        for index, item in enumerate(value):
            yield from _sorted(item, _joined(path, index), carrier)
    elif carrier == "weights" and path.endswith(_BUFFERS):
        yield "buffers", path, value
    elif value is not None or carrier not in _WORDS:  # "scaler": None holds no scaler
        yield carrier or "other", path or "(the whole file)", value


def _has_parts(items: Any, carrier: str | None) -> bool:
    if carrier == "rng" and isinstance(items, tuple):  # one generator's state
        return False
    return any(isinstance(item, Mapping) or _holds_tensors(item) for item in items)


def _sorted_mapping(value: Mapping[Any, Any], path: str, carrier: str | None) -> _Entries:
    if is_optimizer_state(value) and isinstance(value["param_groups"], list | tuple):
        for index, group in enumerate(value["param_groups"]):
            for name, item in unloaded(group).items():
                kind = WIRING if name in ("params", "param_names") else "schedule"
                yield from _sorted_field(kind, _joined(path, f"param_groups[{index}].{name}"), item)
        value, carrier = {k: v for k, v in value.items() if k != "param_groups"}, "optimizer"
    elif is_scheduler_state(value):
        carrier = "schedule"
    elif {"scale", "growth_factor"} <= value.keys():
        carrier = "scaler"
    elif "n_averaged" in value:
        carrier = "average"
    elif carrier is None and is_model_state(value):
        carrier = "weights"
    holds_weights = carrier is None and any(_is_weight(str(k), v) for k, v in value.items())
    for key, item in value.items():
        if holds_weights and is_tensor(item):
            inner_carrier = _beside_weights(str(key), item)
        else:
            inner_carrier = carrier or _by_words(str(key), item)
        yield from _sorted(item, _joined(path, key), inner_carrier)


def _is_weight(key: str, value: Any) -> bool:
    """Is this plainly an entry of a model's state dict, even among entries of other kinds?"""
    if not (is_tensor(value) and value.dtype.is_floating_point):
        return False
    module, _, name = key.rpartition(".")
    return name in ("weight", "bias") or (bool(module) and len(value.shape) > 1)


def _beside_weights(key: str, tensor: Any) -> str | None:
    """The carrier of a tensor, where a model's state dict was merged with the rest of the state."""
    outermost, dot, _ = key.partition(".")
    carrier = _by_words(outermost, tensor)
    # Generators and data positions are integers. A "position_embedding" is neither.
    if carrier in ("rng", "data") and tensor.dtype.is_floating_point:
        carrier = None
    if carrier is not None:
        return carrier
    is_array = tensor.dtype.is_floating_point and len(tensor.shape) > 0  # unlike a loss or a step
    return "weights" if dot or is_array else None


def _sorted_field(carrier: str, path: str, value: Any) -> _Entries:
    """In a parameter group, None is a setting like any other."""
    yield from [(carrier, path, value)] if value is None else _sorted(value, path, carrier)


def _by_words(key: str, value: Any) -> str | None:
    words = set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower()))
    if words & _SETTINGS:
        return "other"
    carrier = next((carrier for carrier, known in _WORDS.items() if words & known), None)
    if carrier == "rng" and is_model_state(value):
        return None  # a GAN's generator
    if carrier == "average" and "loss" in words and not is_model_state(value):
        return None
    return carrier
