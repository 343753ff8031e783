"""Clip a branch's gradients at another norm than its training step does."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from trainmem.state.optimizers import before_each_step, held_parameters


@contextmanager
def clipped_at(most: float, optimizers: Sequence[Any]) -> Iterator[None]:
    """A step that clips gets this norm in place of its own, and another is clipped as it steps."""
    original = nn.utils.clip_grad_norm_
    was_clipped = False

    def clip(parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
        nonlocal was_clipped
        was_clipped = True
        return original(parameters, most, *args, **kwargs)

    def clip_if_needed(optimizer: Any) -> None:
        if not was_clipped:
            scale = getattr(optimizer, "grad_scale", None)  # a fused step unscales by itself
            original(held_parameters(optimizer), most * (1 if scale is None else float(scale)))

    with ExitStack() as stack:
        nn.utils.clip_grad_norm_ = clip
        stack.callback(setattr, nn.utils, "clip_grad_norm_", original)
        for optimizer in optimizers:
            stack.enter_context(before_each_step(optimizer, clip_if_needed))
        yield
