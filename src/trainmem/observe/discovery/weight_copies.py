"""Recognise a copy of the weights, such as a moving average, by its shape and its values."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trainmem.state.modules import parameters_of
from trainmem.state.sampling import sample
from trainmem.state.values import has_data, inner_tensors, local, tensors

# Gradients and moments have the weights' shapes too, but do not point the same way.
_LEAST_COSINE = 0.3


def copied_modules(modules: dict[str, nn.Module], held: set[int]) -> Iterator[tuple[str, str]]:
    """Owner and prefix of each untrained module that is built like a trained one."""
    parts = [
        (owner, prefix, list(parameters_of(part).values()))
        for owner, module in modules.items()
        for prefix, part in module.named_modules()
        if prefix.count(".") < 2
    ]
    trained = {_shapes(weights) for *_, weights in parts if any(id(p) in held for p in weights)}
    whole_modules = (weights for _, prefix, weights in parts if not prefix)
    total = sum(p.numel() for weights in whole_modules for p in weights if id(p) in held)
    taken: list[tuple[str, str]] = []
    for owner, prefix, weights in parts:
        untrained = bool(weights) and not any(id(p) in held for p in weights)
        # A frozen block beside trained ones of its kind is no copy.
        whole = not prefix or ("." not in prefix and sum(p.numel() for p in weights) >= total)
        inside = any(owner == o and is_under(prefix, p) for o, p in taken)
        if untrained and whole and not inside and _shapes(weights) in trained:
            taken.append((owner, prefix))
            yield owner, prefix


def is_under(name: str, prefix: str) -> bool:
    return not prefix or f"{name}.".startswith(f"{prefix}.")


def _shapes(weights: Iterable[Tensor]) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape for tensor in weights)


def is_weight_copy(value: Any, weights: list[Tensor], shapes: set[torch.Size]) -> bool:
    """`shapes` are those of all parameters and buffers, and `weights` the trained parameters."""
    floats = [tensor for tensor in tensors(value) if tensor.dtype.is_floating_point]
    if not floats or not weights or any(map(_is_computed, floats)):
        return False
    if len(floats) == 1 and floats[0].shape == (sum(weight.numel() for weight in weights),):
        return _is_flat_copy(floats[0], weights)
    if len(floats) < min(2, len(weights)) or not set(_shapes(floats)) <= shapes:
        return False
    trained = set(_shapes(weights))
    largest = max(floats, key=lambda tensor: tensor.numel() * (tensor.shape in trained))
    return any(weight.shape == largest.shape and _alike(largest, weight) for weight in weights)


def _is_computed(tensor: Tensor) -> bool:
    return (
        local(tensor).requires_grad
        and not isinstance(tensor, nn.Parameter)
        and not _is_leaf(tensor)
    )


def _is_leaf(tensor: Tensor) -> bool:
    """To ask a view for its `grad_fn` fails once FSDP has changed its base."""
    return not local(tensor)._is_view() and local(tensor).is_leaf


def _is_flat_copy(flat: Tensor, weights: list[Tensor]) -> bool:
    """Its piece for the largest weight stands for all of it."""
    if local(flat) is not flat or flat.layout is not torch.strided or not has_data(flat):
        return False
    sizes = [weight.numel() for weight in weights]
    largest = sizes.index(max(sizes))
    return _alike(flat.detach().narrow(0, sum(sizes[:largest]), sizes[largest]), weights[largest])


def _sample(tensor: Tensor) -> Tensor:
    return sample(local(tensor).detach()).flatten().float().cpu()


def _alike(first: Tensor, second: Tensor) -> bool:
    for tensor in (local(first), local(second)):
        if tensor.layout is not torch.strided or inner_tensors(tensor) or not has_data(tensor):
            return False
    if local(first).numel() != local(second).numel():
        return False
    return float(torch.cosine_similarity(_sample(first), _sample(second), dim=0)) > _LEAST_COSINE
