"""Load a model, optimizers and schedulers from a checkpoint, whatever their keys in it."""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import lr_scheduler

from trainmem.errors import InputError, warn
from trainmem.report.text import first_few
from trainmem.state.checkpoints.contents import is_optimizer_state, is_scheduler_state
from trainmem.state.checkpoints.groups import check_fit, in_order_of, rebuilt_groups
from trainmem.state.checkpoints.on_demand import OnDemand, unloaded
from trainmem.state.checkpoints.reader import Checkpoint, read_checkpoint
from trainmem.state.checkpoints.state_dicts import as_state_dicts
from trainmem.state.checkpoints.state_file import SavedState
from trainmem.state.checkpoints.weights import state_dicts_in, weights_for
from trainmem.state.in_place import laid_out_like
from trainmem.state.inventory import as_list
from trainmem.state.optimizers import is_optimizer
from trainmem.state.values import copied, unresolved


def load_training(
    path: Path, model: nn.Module, optimizer: Any, allow_pickle: bool, options: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The optimizers and the Learner's options. Nothing is loaded until everything fits."""
    checkpoint = read_checkpoint(path, allow_pickle)
    content = _one_save(checkpoint)
    if isinstance(content, SavedState):
        content = as_state_dicts(path, content, model, as_list(optimizer))
    # An unread file may be the one that seems to be missing.
    unread = "".join(f" {checkpoint.unread[name]}" for name in sorted(checkpoint.need_pickle))
    if not (saved := _matching(content, is_optimizer_state)):
        raise InputError(
            f"{path} holds no optimizer state, so training cannot go on from it as it would have; "
            "name the folder if another file has it, or, to measure from a fresh optimizer, load "
            f"the weights and build a Learner.{unread}"
        )
    weights = weights_for(model, content)
    given = _paired("optimizer", as_list(optimizer), saved)
    pairs = [_built(one, state, model) for one, state in given]
    optimizers = [live for live, _ in pairs]
    schedulers = [s(optimizers[0]) if callable(s) else s for s in as_list(options.get("scheduler"))]
    scalers = as_list(options.get("scaler"))
    others = [
        *_paired("scheduler", schedulers, _matching(content, is_scheduler_state), unread),
        *_paired("scaler", scalers, _matching(content, lambda v: "_growth_tracker" in v), unread),
    ]
    if (path / "trainer_state.json").exists() and "clip" not in options:
        warn("A Trainer clips gradients at max_grad_norm, 1 by default; pass clip=, or clip=None.")

    model.load_state_dict(weights, strict=False)
    for live, state in pairs:
        _load_optimizer(live, state)  # after the schedulers are built, as they set the rate
    for live, state in others:
        live.load_state_dict(copied(state))
    if options.get("step") is None:
        _check_schedule(schedulers, len(_matching(content, is_scheduler_state)))
    return optimizers, {**options, "scheduler": schedulers}


def _check_schedule(schedulers: list[Any], saved: int) -> None:
    """A file holds a scheduler's position and its last rate, but no function that it calls."""
    if saved and not schedulers:
        warn(
            "The checkpoint holds a scheduler's state, and none was given, so the rate stays at "
            "its saved value; pass scheduler=, a function of the optimizer."
        )
    for scheduler in map(_active, schedulers):
        if isinstance(scheduler, lr_scheduler.LambdaLR):
            groups = scheduler.optimizer.param_groups
            for function, base, group in zip(
                scheduler.lr_lambdas, scheduler.base_lrs, groups, strict=True
            ):
                rate = float(base * function(scheduler.last_epoch))
                if not math.isclose(rate, float(group["lr"]), rel_tol=1e-3):
                    return warn(
                        f"The scheduler gives a rate of {rate:.3g} at step {scheduler.last_epoch}, "
                        f"where the checkpoint has {float(group['lr']):.3g}; check its length and "
                        "its warm-up."
                    )
    return None


def _active(scheduler: Any) -> Any:
    if not isinstance(scheduler, lr_scheduler.SequentialLR):
        return scheduler
    return _active(scheduler._schedulers[bisect_right(scheduler._milestones, scheduler.last_epoch)])


def _one_save(checkpoint: Checkpoint) -> Any:
    """The content of one moment of training. An output folder may hold several, and an export."""
    path, is_folder = checkpoint.path, checkpoint.path.is_dir()
    for name, reason in checkpoint.unread.items():
        if not is_folder or (name in checkpoint.damaged and "/" not in name):
            raise InputError(reason)
    if not is_folder:
        return checkpoint.content
    parts = checkpoint.parts()
    trained = [name for name, part in parts.items() if _has_optimizer(part)]
    whole = [name for name in trained if _has_weights(parts[name])]
    at_top = [name for name in trained if "/" not in name]
    if len(whole) > 1 or (trained and not at_top):
        raise InputError(
            f"{path} holds the saves {first_few(trained, 3)}; name one checkpoint file, or one "
            "checkpoint-N folder."
        )
    if whole and whole == trained:
        return parts[whole[0]]
    other_saves = tuple(f"{name.rpartition('/')[0]}/" for name in trained if "/" in name)
    parts = {name: part for name, part in parts.items() if not name.startswith(other_saves)}
    if not _has_weights(parts):
        reasons = "".join(f" {checkpoint.unread[name]}" for name in sorted(checkpoint.damaged))
        raise InputError(
            f"{path} holds no weights; name a checkpoint file, or one checkpoint-N folder.{reasons}"
        )
    return parts


def _has_optimizer(part: Any) -> bool:
    return isinstance(part, SavedState) or bool(_matching(part, is_optimizer_state, load=False))


def _has_weights(part: Any) -> bool:
    return any(state_dicts_in(part))


def _matching(
    value: Any, test: Callable[[Mapping[Any, Any]], bool], load: bool = True
) -> list[Any]:
    if isinstance(value := unresolved(value), Mapping):
        if test(value):
            return [_in_memory(value) if load else value]
        value = list(unloaded(value).values())
    inside = value if isinstance(value, list | tuple) else ()
    return [part for item in inside for part in _matching(item, test, load)]


def _in_memory(value: Any) -> Any:
    if isinstance(value, OnDemand):
        entries = {key: _in_memory(item) for key, item in value.items()}
        return list(entries.values()) if 0 in entries else entries
    return list(map(_in_memory, value)) if type(value) is list else value


def _paired(kind: str, live: list[Any], saved: list[Any], unread: str = "") -> list[Any]:
    if live and len(live) != len(saved):
        raise InputError(
            f"The checkpoint holds {len(saved)} {kind} states, for {len(live)} given.{unread}"
        )
    return list(zip(live, saved, strict=False))


def _built(given: Any, saved: Mapping[str, Any], model: nn.Module) -> tuple[Any, Any]:
    """The optimizer, built if `given` is a class, and the saved state in its order."""
    ids = {str(index): index for group in saved["param_groups"] for index in group["params"]}
    # A distributed checkpoint has turned the keys into text.
    saved = {**saved, "state": {ids.get(key, key): item for key, item in saved["state"].items()}}
    if not is_optimizer(given):
        rates = (group.get("initial_lr", group["lr"]) for group in saved["param_groups"])
        groups = zip(rebuilt_groups(model, saved), rates, strict=True)
        given = given([{"params": parameters, "lr": lr} for parameters, lr in groups])
    saved = in_order_of(given, model, saved)
    check_fit(given, saved)
    return given, saved


def _load_optimizer(optimizer: Any, saved: Mapping[str, Any]) -> None:
    optimizer.load_state_dict(copied(saved))
    for stored, group in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        for index, parameter in zip(stored["params"], group["params"], strict=True):
            for slot, value in saved["state"].get(index, {}).items():
                if not (isinstance(value, Tensor) and parameter.ndim):
                    continue
                slots = optimizer.state[parameter]
                if not value.ndim:  # the load casts all but `step`, which changes NAdam's product
                    slots[slot] = value.to(slots[slot].device, copy=True)
                elif slots[slot].stride() != parameter.stride():  # fused kernels assume them
                    slots[slot] = laid_out_like(parameter, slots[slot])
