"""Clip a branch's gradients at another norm than its training step does."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from trainmem.state.optimizers import held_parameters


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

    def before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if closure is None:
            return clip_if_needed(optimizer)

        def clipping_closure() -> Any:
            loss = closure()
            clip_if_needed(optimizer)
            return loss

        return args[:1], {"closure": clipping_closure}

    with ExitStack() as stack:
        nn.utils.clip_grad_norm_ = clip
        stack.callback(setattr, nn.utils, "clip_grad_norm_", original)
        for optimizer in optimizers:
            stack.enter_context(optimizer.register_step_pre_hook(before_step))
        yield
