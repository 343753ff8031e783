"""Sorts the contents of anyone's checkpoint into carriers.

A file holds no live objects. So this goes by the shape of PyTorch's state dicts, and then by
the usual words in their keys.
"""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from trainmem.checkpoints.opening import is_safetensors, load_torch, open_safetensors
from trainmem.errors import InputError
from trainmem.records.saving import MARK, read_state
from trainmem.state.carriers import WIRING
from trainmem.state.values import tensors

Contents = dict[str, tuple[str, Any]]  # by path: the carrier and the value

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
_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
_TRAINER_SETTINGS = "training_args.bin"


def read_checkpoint(path: Path, allow_pickle: bool) -> tuple[Contents, list[str]]:
    """The contents, and notes on what was left unread."""
    if not path.is_dir():
        return _read_file(path, "", allow_pickle), []
    files = sorted(file for file in path.iterdir() if file.suffix in _SUFFIXES and file.is_file())
    if not files:
        raise InputError(f"{path} holds no checkpoint file and no record; name one that does.")
    contents: Contents = {}
    notes = []
    for file in files:
        if file.name == _TRAINER_SETTINGS and not allow_pickle:
            notes.append(f"{file.name} was not compared: it holds settings, and needs pickle.")
        else:
            # Shards and either format of a Hugging Face model read as one model.
            name = re.sub(r"^pytorch_|-\d+-of-\d+$", "", file.stem)
            contents |= _read_file(file, name, allow_pickle)
    if (progress := path / "trainer_state.json").is_file():
        try:
            entries = json.loads(progress.read_bytes()).items()
        except (ValueError, AttributeError):
            raise InputError(f"{progress} is truncated or damaged; use another copy.") from None
        contents |= {f"trainer_state.{name}": ("other", value) for name, value in entries}
    return contents, notes


def _read_file(path: Path, name: str, allow_pickle: bool) -> Contents:
    if not is_safetensors(path):
        value = load_torch(path, allow_pickle)
    elif MARK in ((file := open_safetensors(path)).metadata() or {}):
        state = read_state(path)[1]
        return {_joined(name, key.path): (key.carrier, value) for key, value in state.items()}
    else:
        value = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    found = _sorted(value, name, _by_words(name, value))
    return {where: (carrier, item) for carrier, where, item in found}


def _joined(path: str, key: Any) -> str:
    return f"{path}[{key}]" if isinstance(key, int) else f"{path}.{key}".lstrip(".")


def _sorted(value: Any, path: str, carrier: str | None) -> Iterator[tuple[str, str, Any]]:
    if isinstance(value, nn.Module) or (hasattr(value, "state_dict") and not callable(value)):
        value = value.state_dict()  # a whole object, from a pickle that was allowed
    if isinstance(value, Mapping):
        yield from _sorted_mapping(value, path, carrier)
    elif isinstance(value, list | tuple) and carrier != "rng" and _has_parts(value):
        for index, item in enumerate(value):
            yield from _sorted(item, _joined(path, index), carrier)
    elif carrier == "weights" and path.endswith(_BUFFERS):
        yield "buffers", path, value
    elif value is not None or carrier not in _WORDS:  # "scaler": None holds no scaler
        yield carrier or "other", path or "(the whole file)", value


def _has_parts(items: Any) -> bool:
    return any(isinstance(item, Mapping | Tensor) for item in items)


def _sorted_mapping(
    value: Mapping[Any, Any], path: str, carrier: str | None
) -> Iterator[tuple[str, str, Any]]:
    if {"state", "param_groups"} <= value.keys():
        for index, group in enumerate(value["param_groups"]):
            for name, item in group.items():
                kind = WIRING if name in ("params", "param_names") else "schedule"
                yield kind, _joined(path, f"param_groups[{index}].{name}"), item
        value, carrier = {k: v for k, v in value.items() if k != "param_groups"}, "optimizer"
    elif "last_epoch" in value:
        carrier = "schedule"
    elif {"scale", "growth_factor"} <= value.keys():
        carrier = "scaler"
    elif "n_averaged" in value:
        carrier = "average"
    elif carrier is None and _is_model(value):
        carrier = "weights"
    for key, item in value.items():
        yield from _sorted(item, _joined(path, key), carrier or _by_words(str(key), item))


def _is_model(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    named = [item for key, item in value.items() if not str(key).endswith("_extra_state")]
    flat = all(isinstance(item, Tensor) for item in named)
    return flat and any(item.is_floating_point() for item in named)


def _by_words(key: str, value: Any) -> str | None:
    words = set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower()))
    if words & _SETTINGS:
        return "other"
    carrier = next((carrier for carrier, known in _WORDS.items() if words & known), None)
    if carrier == "rng" and _is_model(value):
        return None  # a GAN's generator
    if carrier == "average" and "loss" in words and not tensors(value)[1:]:
        return None
    return carrier
