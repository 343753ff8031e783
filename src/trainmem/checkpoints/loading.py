"""A Learner's parts from another program's checkpoint. They are known by shape, not by key."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from trainmem.checkpoints.groups import check_fit, rebuilt_groups
from trainmem.checkpoints.opening import is_safetensors, load_torch, open_safetensors
from trainmem.errors import InputError, warn
from trainmem.state.optimizers import is_optimizer
from trainmem.state.values import copied

_USUAL_NAMES = ("model", "state_dict", "model_state_dict", "model_state", "net", "weights")


def load_training(
    path: Path, model: nn.Module, optimizer: Any, allow_pickle: bool, options: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The optimizers and the Learner's options. Nothing is loaded until everything fits."""
    content = _read_folder(path, allow_pickle) if path.is_dir() else _read(path, allow_pickle)
    saved = _found(content, lambda value: {"state", "param_groups"} <= value.keys())
    if not saved:
        raise InputError(
            f"{path} holds no optimizer state, so training cannot go on from it as it would "
            "have; to measure from a fresh optimizer, load the weights and build a Learner."
        )
    weights = _weights(content, model)
    optimizers = _optimizers(optimizer, model, saved)
    given = options.get("scheduler") or []
    schedulers = [
        s(optimizers[0]) if callable(s) else s
        for s in (given if isinstance(given, list) else [given])
    ]
    scalers = [options["scaler"]] if options.get("scaler") else []
    others = [
        *_paired("scheduler", schedulers, _found(content, lambda value: "last_epoch" in value)),
        *_paired("scaler", scalers, _found(content, lambda value: "_growth_tracker" in value)),
    ]
    if (path / "trainer_state.json").exists() and "clip" not in options:
        warn("A Trainer clips gradients at max_grad_norm, 1 by default; pass clip=, or clip=None.")

    model.load_state_dict(weights, strict=False)
    for live, state in zip(optimizers, saved, strict=True):
        _load_optimizer(live, state)  # after the schedulers are built, as they set the rate
    for live, state in others:
        live.load_state_dict(copied(state))
    return optimizers, {**options, "scheduler": schedulers}


def _read(file: Path, allow_pickle: bool) -> Any:
    if not is_safetensors(file):
        return load_torch(file, allow_pickle)
    stored = open_safetensors(file)
    return {name: stored.get_tensor(name) for name in list(stored.keys())}


def _read_folder(folder: Path, allow_pickle: bool) -> dict[str, Any]:
    """As a Hugging Face Trainer writes it, with the weights in any number of shards."""
    shards = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*_model*.bin"))
    if not shards:
        raise InputError(
            f"{folder} holds no weights; name a checkpoint file, or one checkpoint-N folder."
        )
    files = (folder / f"{name}.pt" for name in ("optimizer", "scheduler", "scaler"))
    weights = {
        name: value for shard in shards for name, value in _read(shard, allow_pickle).items()
    }
    return {"model": weights, **{f.stem: _read(f, allow_pickle) for f in files if f.exists()}}


def _found(content: Any, test: Callable[[Mapping[Any, Any]], bool]) -> list[Any]:
    if isinstance(content, Mapping) and test(content):
        return [content]
    inside = (
        content.values()
        if isinstance(content, Mapping)
        else content
        if isinstance(content, list | tuple)
        else ()
    )
    return [found for value in inside for found in _found(value, test)]


def _paired(kind: str, live: list[Any], saved: list[Any]) -> list[tuple[Any, Any]]:
    if live and len(live) != len(saved):
        raise InputError(f"The checkpoint holds {len(saved)} {kind} states, for {len(live)} given.")
    return list(zip(live, saved, strict=False))


def _optimizers(given: Any, model: nn.Module, saved: list[Any]) -> list[Any]:
    pairs = _paired("optimizer", list(given) if isinstance(given, list | tuple) else [given], saved)
    optimizers = []
    for one, state in pairs:
        if not is_optimizer(one):
            rates = (group.get("initial_lr", group["lr"]) for group in state["param_groups"])
            one = one(
                [
                    {"params": p, "lr": lr}
                    for p, lr in zip(rebuilt_groups(model, state), rates, strict=True)
                ]
            )
        check_fit(one, state)
        optimizers.append(one)
    return optimizers


def _load_optimizer(optimizer: Any, saved: Mapping[str, Any]) -> None:
    optimizer.load_state_dict(copied(saved))
    # Loading casts every slot but `step` to the parameter's dtype, which changes NAdam's product.
    for stored, group in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        for index, parameter in zip(stored["params"], group["params"], strict=True):
            for slot, value in saved["state"].get(index, {}).items():
                if isinstance(value, Tensor) and not value.ndim and parameter.ndim:
                    optimizer.state[parameter][slot] = optimizer.state[parameter][slot].to(
                        value.dtype
                    )


def _plain_name(name: str) -> str:
    """Without what `torch.compile`, DDP and PEFT add to a name."""
    return name.replace("_orig_mod.", "").replace(".default.", ".").removeprefix("module.")


def _weights(content: Any, model: nn.Module) -> dict[str, Any]:
    own = model.state_dict(keep_vars=True)
    first = _plain_name(next(name for name, p in model.named_parameters() if p.requires_grad))
    entries = content.items() if isinstance(content, Mapping) else enumerate(content)
    candidates = {
        str(key): {_plain_name(str(name)): item for name, item in value.items()}
        for key, value in entries
        if isinstance(value, Mapping) and any(isinstance(item, Tensor) for item in value.values())
    }
    usual = [key for key in _USUAL_NAMES if key in candidates]
    holding = usual[:1] or [
        key for key, value in candidates.items() if any(n.endswith(first) for n in value)
    ]
    if len(holding) != 1:
        raise InputError(
            "Cannot tell which entry of the checkpoint holds the weights; call it one of "
            f"{', '.join(_USUAL_NAMES)}."
        )
    saved = candidates[holding[0]]
    # A LightningModule puts the attribute's name before those of the network inside it.
    prefixes = {name.removesuffix(first) for name in saved if name.endswith(f".{first}")}
    prefix = prefixes.pop() if first not in saved and len(prefixes) == 1 else ""
    weights = {name: saved[key] for name in own if (key := prefix + _plain_name(name)) in saved}
    _check_weights(own, weights)
    return weights


def _check_weights(own: Mapping[str, Any], weights: Mapping[str, Any]) -> None:
    for name, value in weights.items():
        if isinstance(value, Tensor) and value.shape != own[name].shape:
            raise InputError(
                f"{name} has shape {tuple(value.shape)} in the checkpoint, and "
                f"{tuple(own[name].shape)} in the model."
            )
    loaded = {id(own[name]) for name in weights}  # a tied weight is saved under one name
    missing = {name: value for name, value in own.items() if id(value) not in loaded}
    # An adapter's checkpoint leaves out the whole frozen model.
    adapter = any(isinstance(v, nn.Parameter) and not v.requires_grad for v in missing.values())
    for name, value in missing.items():
        if not adapter or getattr(value, "requires_grad", False):
            raise InputError(f"The checkpoint has no {name}; is this the model that wrote it?")
