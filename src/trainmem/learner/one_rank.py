"""Keep a measurement on one rank. A collective that the other ranks do not join would hang."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from trainmem.errors import InputError
from trainmem.learner.learner import Learner
from trainmem.state.optimizers import held_parameters
from trainmem.state.ranks import is_in_lockstep, rank_and_count
from trainmem.state.values import local

_CURE = "run the whole job under `trainmem measure`, or record it with tm.capture on every rank"


class _NoCollectives(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in op.namespace:
            raise InputError(
                f"This training talks to the other ranks ({op.name()}), and a measurement runs "
                f"on one rank; {_CURE}."
            )
        return op(*args, **(kwargs or {}))


@contextmanager
def on_one_rank(learner: Learner, modules: Sequence[nn.Module]) -> Iterator[list[str]]:
    """Run DDP's inner module in its place, and refuse any other collective. Yields cautions."""
    if is_in_lockstep():
        yield []
        return
    held = [p for optimizer in learner.optimizers for p in held_parameters(optimizer)]
    if any(local(p) is not p for p in (*held, *learner.model.parameters())):
        raise InputError(f"The model is sharded, and a measurement needs all of it; {_CURE}.")
    _, ranks = rank_and_count()
    wrappers = [m for m in modules if isinstance(m, nn.parallel.DistributedDataParallel)]
    caution = (
        f"The branches trained on this rank alone, without averaging gradients over the {ranks} "
        "ranks, so the result is for the batch size that they were given."
    )
    with ExitStack() as stack:
        for wrapper in wrappers:
            vars(wrapper)["forward"] = wrapper.module.__call__
            stack.callback(vars(wrapper).pop, "forward", None)
        if ranks > 1:
            stack.enter_context(_NoCollectives())
        yield [caution] if wrappers and ranks > 1 else []
