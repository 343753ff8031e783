"""The private names of FSDP2 that the observer depends on."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

_REGISTRY = "torch.distributed._composable_state"


def as_sharded() -> AbstractContextManager[None]:
    """Let modules show the shards that the optimizer steps. Nothing is freed or communicated.

    After an evaluation, the outermost module still holds its gathered parameters.
    """
    states = getattr(sys.modules.get(_REGISTRY), "_module_state_mapping", None)
    return _swapped(list(states.values())) if states else nullcontext()


@contextmanager
def _swapped(states: list[Any]) -> Iterator[None]:
    gathered = []
    for parameter in _managed_parameters(states):
        info = parameter._module_info
        shared = zip(info.shared_modules, info.shared_param_names, strict=True)
        for module, name in ((info.module, info.param_name), *shared):
            if module._parameters.get(name) is not parameter.sharded_param:
                gathered.append((module, name, module._parameters.get(name)))
                module._parameters[name] = parameter.sharded_param
    try:
        yield
    finally:
        for module, name, tensor in gathered:
            module._parameters[name] = tensor


def _managed_parameters(states: list[Any]) -> Iterator[Any]:
    for entry in states:
        # A weak reference in newer versions.
        for group in _groups(entry() if callable(entry) else entry):
            yield from group.fsdp_params


def _groups(state: Any) -> list[Any]:
    groups = vars(state).get("_fsdp_param_groups") or [vars(state).get("_fsdp_param_group")]
    return list(filter(None, groups))


def parameter_groups(module: Any) -> list[Any]:
    """FSDP2 keeps its switches in these, such as whether gradients are reduced now."""
    return _groups(module._get_fsdp_state()) if hasattr(type(module), "_get_fsdp_state") else []


def holds_back_gradients(root: Any) -> bool:
    """Until they are reduced, gradients lie beside the gathered parameters, and not in `.grad`."""
    return any(
        vars(parameter).get("unsharded_accumulated_grad") is not None
        or getattr(vars(parameter).get("_unsharded_param"), "grad", None) is not None
        for module in root.modules()
        for group in parameter_groups(module)
        for parameter in group.fsdp_params
    )


def reshard(root: Any) -> None:
    """Drop the gathered parameters, which a change to the shards would not reach."""
    if _REGISTRY in sys.modules:
        for module in root.modules():
            if hasattr(type(module), "_get_fsdp_state"):
                module.reshard()
