"""A complete checkpoint of a Learner: one safetensors file, replaced atomically."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from trainmem.checkpoints.encoding import Encoder, Unencodable, decode
from trainmem.checkpoints.opening import open_safetensors
from trainmem.errors import InputError
from trainmem.files import replacing
from trainmem.state.carriers import Key
from trainmem.state.objects import StateDictAdapter
from trainmem.state.rng import generator_adapters
from trainmem.state.snapshot import Adapter, restore
from trainmem.state.values import copied

if TYPE_CHECKING:
    from trainmem.engines.learner import Learner

FORMAT = 1
MARK = "trainmem.state"
_VALUES = "values"


def save_state(path: str | Path, learner: "Learner", *, data: Any = None, **values: Any) -> Path:
    """Save all of `learner`, its random generators, the position of `data`, and plain `values`.

    `data` is any object with `state_dict`, such as torchdata's `StatefulDataLoader`. Saving does
    not change the run, and a kill during it leaves the previous file whole.
    """
    adapters = [*_adapters(learner, data), *generator_adapters(learner.generators)]
    state = {key: value for adapter in adapters for key, value in adapter.read().items()}
    state |= {**learner.frozen, **{Key("other", _VALUES, name): v for name, v in values.items()}}
    encode = Encoder({id(p): name for name, p in learner.model.named_parameters()})
    entries = []
    for key, value in state.items():
        try:
            entries.append([*key, encode(value)])
        except Unencodable as error:
            if not callable(value) or key.owner == _VALUES:  # code stays as the script builds it
                raise InputError(
                    f"Cannot save {key.path} without pickle: it holds a {error}; keep to tensors, "
                    "arrays, numbers, text, and lists and dicts of them."
                ) from None
    header = json.dumps({"format": FORMAT, "parts": _parts(learner, data), "entries": entries})
    with replacing(Path(path)) as draft:
        save_file(encode.tensors, draft, {MARK: header})
    return Path(path)


def restore_state(path: str | Path, learner: "Learner", *, data: Any = None) -> dict[str, Any]:
    """Put back what `save_state` saved, and return its plain values. Call it last before the loop.

    A file that does not fit `learner` is refused before anything is changed.
    """
    parameters = dict(learner.model.named_parameters())
    parts, state = read_state(Path(path), lambda name: parameters.get(name, name), place=True)
    adapters = _adapters(learner, data)
    live = {key: value for adapter in learner.adapters for key, value in adapter.read().items()}
    _check_parts(path, parts, _parts(learner, data))
    _check_shapes(path, state, {**live, **learner.frozen})
    code = {key: value for key, value in live.items() if callable(value)}
    restore(adapters, code | state)
    for key, parameter in learner.frozen.items():
        parameter.data.copy_(state[key])
    if isinstance(data, torch.utils.data.DataLoader):
        # This makes a StatefulDataLoader build its iterator now. Left to the loop, that would draw
        # a seed from the restored generator, which the uninterrupted run never drew.
        data.state_dict()  # type: ignore[attr-defined]
    restore([h for h in generator_adapters(learner.generators) if h.key in state], state)
    values = {key.name: value for key, value in state.items() if key.owner == _VALUES}
    return copied(values)


def read_state(
    path: Path, parameter: Callable[[str], Any] = str, *, place: bool = False
) -> tuple[dict[str, str], dict[Key, Any]]:
    """The type of each saved object, and the state. With `place`, tensors go to their devices."""
    file = open_safetensors(path)
    if MARK not in (file.metadata() or {}):
        raise InputError(f"{path} was not written by trainmem.save_state; load it as it was saved.")

    def tensor(name: str, device: str) -> Tensor:
        available = place and device != "cpu" and torch.accelerator.is_available()
        return file.get_tensor(name).to(device if available else "cpu")

    try:
        header = json.loads(file.metadata()[MARK])
        if (version := header["format"]) == FORMAT:
            entries = header["entries"]
            return header["parts"], {Key(*k): decode(v, tensor, parameter) for *k, v in entries}
    except (ValueError, LookupError, TypeError, SafetensorError):
        raise InputError(f"{path} is damaged; go back to an earlier checkpoint.") from None
    raise InputError(f"{path} has format {version}, and this trainmem reads {FORMAT}; upgrade it.")


def _adapters(learner: "Learner", data: Any) -> list[Adapter]:
    if data is None:
        return learner.adapters
    if not (hasattr(data, "state_dict") and hasattr(data, "load_state_dict")):
        raise InputError(
            f"data needs state_dict and load_state_dict, which {type(data).__name__} lacks; "
            "use torchdata's StatefulDataLoader."
        )
    return [*learner.adapters, StateDictAdapter(data, "data", "data")]


def _parts(learner: "Learner", data: Any) -> dict[str, str]:
    named = {"scaler": learner.scaler, "average": learner.average, "data": data, **learner.extras}
    named |= {f"optimizer {n}": part for n, part in enumerate(learner.optimizers, 1)}
    named |= {f"scheduler {n}": part for n, part in enumerate(learner.schedulers, 1)}
    parts = {name: type(part).__name__ for name, part in named.items() if part is not None}
    groups = [len(optimizer.param_groups) for optimizer in learner.optimizers]
    return parts | {"parameter groups": str(groups), "accumulate": str(learner.accumulate)}


def _check_parts(path: str | Path, saved: Mapping[str, str], live: Mapping[str, str]) -> None:
    for name in {**saved, **live}:
        if saved.get(name) != live.get(name):
            raise InputError(
                f"{path} holds {saved.get(name, 'nothing')} for {name}, but this run has "
                f"{live.get(name, 'nothing')}; build and pass the same objects as at the save."
            )


def _check_shapes(path: str | Path, saved: Mapping[Key, Any], live: Mapping[Key, Any]) -> None:
    def form(value: Any) -> str:
        return f"{value.dtype} {tuple(value.shape)}" if isinstance(value, Tensor) else "nothing"

    for key in {**saved, **live}:
        # A buffer may have grown or been filled in training, so it only has to be there.
        absent = key.carrier == "buffers" and (key in saved) != (key in live)
        if absent or (key.carrier == "weights" and form(saved.get(key)) != form(live.get(key))):
            raise InputError(
                f"{path} holds {form(saved.get(key))} for {key.path}, but this model has "
                f"{form(live.get(key))}; build the same model as at the save."
            )
