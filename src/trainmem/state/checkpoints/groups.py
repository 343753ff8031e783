"""Which parameter each entry of a saved optimizer belongs to. Most files have only positions."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from trainmem.errors import InputError
from trainmem.state.checkpoints.names import match_names

Saved = Mapping[str, Any]  # an optimizer's `state_dict`
MAX_GUESSES = 10_000
_ASK = "build the optimizer with its groups as training did, and pass that in place of the class"


def fits(parameter: Tensor, slots: Mapping[str, Any]) -> bool:
    """Factored and flattened slots, as Adafactor and LBFGS have, say nothing about the shape."""
    shapes = [
        value.shape
        for name, value in slots.items()
        if isinstance(value, Tensor) and value.ndim and "row" not in name and "col" not in name
    ]
    return not shapes or parameter.shape in shapes or "func_evals" in slots


def _named_groups(model: nn.Module, saved: Saved) -> list[list[nn.Parameter]] | None:
    """The model's parameters in each saved group, if the file names them all."""
    named = dict(model.named_parameters())
    groups = [group.get("param_names", group["params"]) for group in saved["param_groups"]]
    names = [name for group in groups for name in group]
    matched = match_names((name for name in names if isinstance(name, str)), named)
    if not all(name in matched for name in names):
        return None
    return [[named[matched[name]] for name in group] for group in groups]


def in_order_of(optimizer: Any, model: nn.Module, saved: Saved) -> Saved:
    """`load_state_dict` goes by position, also where names show that the order is another."""
    named = _named_groups(model, saved)
    if named is None or list(map(len, named)) != [len(g["params"]) for g in optimizer.param_groups]:
        return saved
    groups = []
    for parameters, stored, live in zip(
        named, saved["param_groups"], optimizer.param_groups, strict=True
    ):
        places = {id(parameter): place for place, parameter in enumerate(parameters)}
        if places.keys() != set(map(id, live["params"])):
            raise InputError(f"A saved group holds other parameters than this one does; {_ASK}.")
        order = [places[id(parameter)] for parameter in live["params"]]
        lists = stored.keys() & {"params", "param_names"}
        groups.append({**stored, **{name: [stored[name][at] for at in order] for name in lists}})
    return {**saved, "param_groups": groups}


def rebuilt_groups(model: nn.Module, saved: Saved) -> list[list[nn.Parameter]]:
    """By name where names were saved; else the one way to deal the parameters out in order."""
    if (by_name := _named_groups(model, saved)) is not None:
        return by_name
    named, groups = dict(model.named_parameters()), saved["param_groups"]
    count = sum(len(group["params"]) for group in groups)
    trainable = [parameter for parameter in named.values() if parameter.requires_grad]
    if count not in (len(trainable), len(named)):
        raise InputError(
            f"The saved optimizer holds {count} tensors, and the model has {len(trainable)} "
            f"trainable ones; freeze what training froze, or {_ASK}."
        )
    parameters = trainable if count == len(trainable) else list(named.values())
    slots = [[saved["state"].get(index, {}) for index in group["params"]] for group in groups]
    ways = _deals(parameters, slots)
    if len(ways) != 1:
        problem = "allow several ways to group" if ways else "do not match the order of"
        raise InputError(
            f"The shapes in the saved optimizer {problem} the model's parameters; {_ASK}."
        )
    return [
        [p for p, g in zip(parameters, ways[0], strict=True) if g == number]
        for number in range(len(groups))
    ]


def _deals(parameters: Sequence[Tensor], slots: Sequence[Sequence[Saved]]) -> list[tuple[int, ...]]:
    """Up to two ways to give each parameter a group, such that every shape fits."""
    ways: dict[tuple[int, ...], list[tuple[int, ...]]] = {(0,) * len(slots): [()]}
    for parameter in parameters:
        earlier, ways = ways, {}
        for filled, deals in earlier.items():
            for group, at in enumerate(filled):
                if at < len(slots[group]) and fits(parameter, slots[group][at]):
                    known_deals = ways.setdefault(
                        (*filled[:group], at + 1, *filled[group + 1 :]), []
                    )
                    known_deals += [(*deal, group) for deal in deals][: 2 - len(known_deals)]
        if len(ways) > MAX_GUESSES:
            return [(), ()]
    return next(iter(ways.values()), [])


def check_fit(optimizer: Any, saved: Saved) -> None:
    """`load_state_dict` would accept wrong shapes, and the state of another kind of optimizer."""
    sizes = [
        [len(g["params"]) for g in groups]
        for groups in (saved["param_groups"], optimizer.param_groups)
    ]
    if sizes[0] != sizes[1]:
        raise InputError(
            f"The saved optimizer has groups of {sizes[0]} tensors, and this one of {sizes[1]}."
        )
    newer = {
        "foreach",
        "fused",
        "capturable",
        "differentiable",
        "maximize",
        "decoupled_weight_decay",
    }
    for stored, group in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        lacking = optimizer.defaults.keys() - stored.keys() - newer
        coupled = stored.get("decoupled_weight_decay") is False and stored.get("weight_decay")
        if lacking or (coupled and type(optimizer).__name__ == "AdamW"):
            raise InputError(
                f"The checkpoint was not written by {type(optimizer).__name__}: its settings are "
                f"{', '.join(sorted(stored.keys() - newer - {'params'}))}."
            )
        for index, parameter in zip(stored["params"], group["params"], strict=True):
            if not fits(parameter, saved["state"].get(index, {})):
                raise InputError(
                    f"Entry {index} of the saved optimizer does not fit its parameter, of shape "
                    f"{tuple(parameter.shape)}; give the parameters in the order that training did."
                )
