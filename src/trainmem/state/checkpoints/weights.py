"""Find a model's weights in a checkpoint, under whatever key and wrapper they were saved."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from trainmem.errors import InputError
from trainmem.state.checkpoints.contents import is_optimizer_state
from trainmem.state.checkpoints.names import exported_names, match_names, plain_name
from trainmem.state.checkpoints.on_demand import is_tensor, unloaded
from trainmem.state.values import unresolved

_USUAL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "net", "weights")


def state_dicts_in(value: Any, key: str = "") -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """Each dict of tensors that is no optimizer's, with its key."""
    if isinstance(value := unresolved(value), list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, Mapping) and not is_optimizer_state(value):
        if any(map(is_tensor, unloaded(value).values())):
            yield key, value
        for name, item in unloaded(value).items():
            yield from state_dicts_in(item, f"{key}.{name}".lstrip("."))


def weights_for(model: nn.Module, content: Any) -> dict[str, Any]:
    """The saved values by the model's own names, once it is certain that they fit."""
    live = model.state_dict(keep_vars=True)
    trained = [name for name, p in model.named_parameters() if p.requires_grad]
    if not trained:
        raise InputError("The model has no trainable parameter; unfreeze what training trained.")
    spellings = [{name: name for name in live}]
    if exported := exported_names(model):
        spellings.append(spellings[0] | exported)
    saved = _chosen(dict(state_dicts_in(content)), {spelling[trained[0]] for spelling in spellings})
    names = max(
        (_matched(spelling, saved, spelling[trained[0]]) for spelling in spellings), key=len
    )
    weights = {name: saved[saved_name] for name, saved_name in names.items()}
    _check_fit(live, weights)
    return weights


def _prefixes(saved: Mapping[Any, Any], name: str) -> set[str]:
    """What stands before `name`: a LightningModule adds the attribute that holds the network."""
    ending = f".{plain_name(name)}"
    dotted = (f".{plain_name(str(saved_name))}" for saved_name in saved)
    return {
        f"{dotted_name.removesuffix(ending)}.".lstrip(".")
        for dotted_name in dotted
        if dotted_name.endswith(ending)
    }


def _chosen(candidates: Mapping[str, Mapping[Any, Any]], first: set[str]) -> Mapping[Any, Any]:
    holding = [
        k for k, candidate in candidates.items() if any(_prefixes(candidate, n) for n in first)
    ]
    if usual := [key for key in _USUAL_KEYS if key in candidates]:
        return candidates[next((key for key in usual if key in holding), usual[0])]
    if len(holding) > 1:  # as for "app.model" beside "app.ema"
        holding = [key for key in holding if key.rpartition(".")[2] in _USUAL_KEYS]
    if len(holding) != 1:
        raise InputError(
            "Cannot tell which entry of the checkpoint holds the weights; call it one of "
            f"{', '.join(_USUAL_KEYS)}."
        )
    return candidates[holding[0]]


def _matched(spelling: Mapping[str, str], saved: Mapping[Any, Any], first: str) -> dict[str, str]:
    prefixes = _prefixes(saved, first)
    prefix = prefixes.pop() if len(prefixes) == 1 else ""
    matched = match_names((prefix + name for name in spelling.values()), map(str, saved))
    return {
        live_name: matched[prefix + name]
        for live_name, name in spelling.items()
        if prefix + name in matched
    }


def _check_fit(live: Mapping[str, Any], weights: Mapping[str, Any]) -> None:
    for name, value in weights.items():
        if isinstance(value, Tensor) and value.shape != live[name].shape:
            raise InputError(
                f"{name} has shape {tuple(value.shape)} in the checkpoint, and "
                f"{tuple(live[name].shape)} in the model."
            )
    loaded = {id(live[name]) for name in weights}  # a tied weight is saved under one name
    missing = {name: value for name, value in live.items() if id(value) not in loaded}
    # An adapter's checkpoint leaves out the whole frozen model.
    adapter = any(isinstance(v, nn.Parameter) and not v.requires_grad for v in missing.values())
    for name, value in missing.items():
        if not adapter or getattr(value, "requires_grad", False):
            raise InputError(f"The checkpoint has no {name}; is this the model that wrote it?")
