"""The private names of torch that the observer depends on."""

import sys
import traceback
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import BatchSampler, RandomSampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from trainmem.state.values import local

LoaderIterator = _BaseDataLoaderIter
# A global forward hook would not see keyword arguments, which is all that some models get.
MODULE_CALL = (nn.Module, "_call_impl")
# What a scheduler keeps of its last call. No later rate depends on these.
SCHEDULER_NOTES = (
    "_step_count",
    "_last_lr",
    "_get_lr_called_within_step",
    "_is_initial",
    "verbose",
)
_ONLY_COMMUNICATE = ("torch.nn.parallel.", "torch.distributed.")
_MOST_NODES = 1000  # of an autograd graph, to look at
_native: Any = torch._C
# These open the file that is their first argument in C++, out of sight of Python's audit events.
NATIVE_WRITERS = (
    (_native.PyTorchFileWriter, "__init__"),  # torch.save, torch.export and torch.package
    (_native.ScriptModule, "save"),
    (_native.ScriptModule, "_save_for_mobile"),
    (_native.ScriptFunction, "save"),
)


def is_traced() -> bool:
    """Under `jit.trace`, `export` or `vmap` a tensor is a stand-in without data of its own."""
    return is_building_a_graph() or is_in_functional_transform() or is_capturing()


def is_building_a_graph() -> bool:
    """Then nothing trains, and whatever we computed would become a part of the graph."""
    if _native._is_tracing() or torch.compiler.is_compiling():
        return True
    if not _native._len_torch_dispatch_stack():
        return False
    modes = _native._TorchDispatchModeKey
    return any(_native._get_dispatch_mode(mode) is not None for mode in (modes.PROXY, modes.FAKE))


def is_capturing() -> bool:
    """While a CUDA graph is captured nothing runs, and a read would spoil the capture."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class AutogradEngine:
    """Stands in for autograd's engine, which Megatron calls without `torch.autograd.backward`."""

    OWNER = (torch.autograd.Variable, "_execution_engine")

    def __init__(self, around_backward: Any) -> None:
        self._engine = getattr(*self.OWNER)
        self._around_backward = around_backward

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("accumulate_grad"):  # and not `torch.autograd.grad`
            return self._around_backward(self._engine.run_backward, *args, **kwargs)
        return self._engine.run_backward(*args, **kwargs)


def is_computed_precisely(loss: Any) -> bool:
    """In float32 or better, as far as its graph shows. A GPU may use TF32 for that dtype."""
    if not isinstance(loss, Tensor) or not loss.is_cpu or loss.grad_fn is None:
        return False
    pending: list[Any] = [loss.grad_fn]
    seen = set(pending)
    while pending and len(seen) < _MOST_NODES:
        node = pending.pop()
        function = getattr(node, "_forward_cls", None)
        if function and not function.__module__.startswith(_ONLY_COMMUNICATE):
            return False  # compiled code, or a function of the user's, hides its insides
        if any(output.dtype in (torch.float16, torch.bfloat16) for output in node._input_metadata):
            return False
        earlier = {other for other, _ in node.next_functions if other is not None} - seen
        seen |= earlier
        pending += earlier
    return True


def overflow_flags(scaler: Any, optimizer: Any) -> list[Tensor]:
    """Between the scaler's `step` and its `update`: one is not 0 if that step was skipped."""
    state = getattr(scaler, "_per_optimizer_states", {}).get(id(optimizer), {})
    return list(state.get("found_inf_per_device", {}).values())


def scale_of(scaler: Any) -> Tensor | None:
    """Its `get_scale` would wait for the device."""
    return vars(scaler).get("_scale")


def direct_tensors(
    modules: list[nn.Module], left_out: Collection[tuple[int, str]] = ()
) -> tuple[list[Any], list[Any]]:
    """The parameters and the buffers of these very modules, far faster than `parameters()`.

    `left_out` has a module's id and a buffer's name.
    """
    parameters = [tensor for module in modules for tensor in module._parameters.values()]
    buffers = ((id(module), *pair) for module in modules for pair in module._buffers.items())
    return parameters, [tensor for at, name, tensor in buffers if (at, name) not in left_out]


def writes_to_buffers(module: nn.Module) -> dict[int, int]:
    """How often each has been changed in place, by its id. No rounding reaches that.

    Those that no state_dict holds are left out, since a resume may fill them by hand.
    """
    parts = list(module.modules())
    unsaved = {(id(part), name) for part in parts for name in part._non_persistent_buffers_set}
    buffers = direct_tensors(parts, unsaved)[1]
    counted = (buffer for buffer in buffers if type(buffer) is Tensor and not buffer.is_inference())
    return {id(buffer): buffer._version for buffer in counted}


def unsaved_buffers(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Those that were registered with persistent=False, by their full names."""
    for prefix, part in module.named_modules():
        for name in part._non_persistent_buffers_set:
            if (buffer := part._buffers.get(name)) is not None:
                yield f"{prefix}.{name}".lstrip("."), buffer


def has_yielded(iterator: Any) -> bool:
    return bool(iterator._num_yielded)


def progress_of(iterator: Any) -> tuple[int, Any]:
    """The batches that it has given, and their sampler."""
    return iterator._num_yielded, iterator._index_sampler


def has_workers(iterator: Any) -> bool:
    return bool(iterator._num_workers)


def keeps_workers(iterator: Any) -> bool:
    return bool(iterator._persistent_workers)


def shuffler_of(loader: Any) -> Any:
    """The generator from which it draws each epoch's order, if torch's own sampler does that."""
    batches = vars(loader).get("batch_sampler")
    rows = batches.sampler if type(batches) is BatchSampler else vars(loader).get("sampler")
    if type(rows) is not RandomSampler:
        return None
    return rows.generator or torch.default_generator


def dataset_of(iterator: Any) -> Any:
    return iterator._dataset


def shard_of(whole: Tensor, like: Any) -> Tensor:
    """The part of a whole tensor that this rank holds of the DTensor `like`."""
    starts, _ = place_of_shard(like)
    places = zip(starts, local(like).shape, strict=True)
    return whole[tuple(slice(at, at + size) for at, size in places)]


def place_of_shard(tensor: Any) -> tuple[tuple[int, ...], bool]:
    """Where this rank's part begins, and whether no lower rank has a copy of that part."""
    if not hasattr(tensor, "device_mesh"):
        return (0,) * tensor.ndim, True
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    mesh = tensor.device_mesh
    _, starts = compute_local_shape_and_global_offset(tensor.shape, mesh, tensor.placements)
    axes = zip(tensor.placements, mesh.get_coordinate(), strict=True)
    return tuple(starts), not any(placement.is_replicate() and at for placement, at in axes)


def push_mode(mode: Any) -> None:
    _native._push_on_torch_function_stack(mode)


def remove_mode(mode: Any) -> None:
    """Wherever it is on the stack of torch function modes."""
    modes = [
        _native._pop_torch_function_stack() for _ in range(_native._len_torch_function_stack())
    ]
    for other in reversed(modes):
        if other is not mode:
            push_mode(other)


@contextmanager
def without_mode(mode: Any) -> Iterator[None]:
    """With a mode on the stack, every op is slower and some take another path."""
    depth = _native._len_torch_function_stack()
    if not depth or _native._get_function_stack_at(depth - 1) is not mode:
        yield
        return
    _native._pop_torch_function_stack()
    try:
        yield
    finally:
        push_mode(mode)


def is_checkpointed() -> bool:
    """Is the caller inside `torch.utils.checkpoint`?"""
    top = getattr(_native._autograd, "_top_saved_tensors_default_hooks", None)
    if top is None:  # in older versions only the stack shows it, by the non-reentrant generator
        calls = (frame for frame, _ in traceback.walk_stack(None))
        of_checkpoint = (
            frame for frame in calls if frame.f_globals.get("__name__") == "torch.utils.checkpoint"
        )
        return any("gen" in frame.f_locals for frame in of_checkpoint)
    hooks = top(True)
    return getattr(hooks and hooks[0], "__module__", "") == "torch.utils.checkpoint"


def saves_tensors_plainly() -> AbstractContextManager[Any]:
    """Overrides the hooks of a checkpointed block that the caller is inside."""
    if not is_checkpointed():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def autocasts() -> tuple[tuple[str, torch.dtype], ...]:
    """The kinds of device on which autocast is on, each with its dtype."""
    enabled = filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu"))
    return tuple((device, torch.get_autocast_dtype(device)) for device in enabled)


class SharedCasts:
    """Keeps autocast's cache of weights from call to call, as one `with` block around them does."""

    def __init__(self) -> None:
        self._block: int | None = None

    def go_on(self, block: int | None, *, is_casting: bool) -> None:
        if block != self._block:
            self.close()
            if is_casting and block is not None:
                self._block = block
                torch.autocast_increment_nesting()

    def close(self) -> None:
        if self._block is not None:
            self._block = None
            if not torch.autocast_decrement_nesting():
                torch.clear_autocast_cache()


def eager() -> AbstractContextManager[Any]:
    """Compiled code runs as it is written, until the block ends. This imports no compiler."""
    if "torch._dynamo" not in sys.modules:
        return nullcontext()
    return torch.compiler.set_stance("force_eager")


def is_in_functional_transform() -> bool:
    """There a module's tensors are stand-ins, which have no storage."""
    return bool(_native._are_functorch_transforms_active())
