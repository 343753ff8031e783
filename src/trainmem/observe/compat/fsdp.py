"""The private names of FSDP2 that the observer depends on."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def as_sharded() -> Iterator[None]:
    """Let modules show the shards that the optimizer steps. Nothing is freed or communicated.

    After an evaluation, the outermost module still holds its gathered parameters.
    """
    gathered = []
    for parameter in _managed_parameters():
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


def _managed_parameters() -> Iterator[Any]:
    registry = sys.modules.get("torch.distributed._composable_state")
    for entry in list(getattr(registry, "_module_state_mapping", {}).values()):
        state = vars(entry() if callable(entry) else entry)  # a weak reference in newer versions
        groups = state.get("_fsdp_param_groups") or [state.get("_fsdp_param_group")]
        for group in filter(None, groups):
            yield from group.fsdp_params
