"""Turn forward passes, backward passes and optimizer steps into one record for each update."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from trainmem.observe.tracking import passes
from trainmem.observe.tracking.records import UpdateRecord
from trainmem.script.events import FirstBackward, FirstUpdate, Started
from trainmem.script.process.identity import Process
from trainmem.state.checksums import checksum
from trainmem.state.optimizers import held_parameters
from trainmem.state.values import local, tensors


class Listener(Protocol):
    def on_start(self) -> None: ...
    def on_training_pass(self, module: nn.Module | None, inputs: Any) -> Any: ...
    def on_first_backward(self, loss: Any) -> None: ...
    def before_update(self) -> None: ...
    def on_step(self, number: int) -> None: ...
    def after_step(self) -> None: ...
    def on_update(self, record: UpdateRecord, last: bool) -> None: ...


class UpdateTracker:
    def __init__(self, process: Process, listener: Listener) -> None:
        self._process, self._listener = process, listener
        self.count = 0  # of updates
        self.passes = 0  # that trained, since the last update
        self.synced = False
        self.sites = list(process.plan.sites)
        self.sites_at_step = 0
        self.always_locate = False  # or only until the sync point, since it takes time
        self._record = UpdateRecord()
        self._stepped: set[int] = set()
        self._scaled: tuple[Any, Any] = (None, None)
        self._labels = ""
        self._started = self._backward_seen = self._cleared = False

    def sync(self) -> None:
        self.synced, self._record = True, UpdateRecord()
        self._backward_seen = self._cleared = False

    def see_batch(self, batch: Any) -> None:
        """Labels tell other rows from the same rows under another augmentation."""
        labels = [tensor for tensor in tensors(batch) if not tensor.is_floating_point()]
        self._labels = checksum(labels or batch)

    def call(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        nesting = self._process.nesting
        if nesting.inside:
            return original(module, *args, **kwargs)
        begun = None
        if torch.is_grad_enabled() and self._process.is_trainer() and not _is_traced():
            with self._process.unwatched():
                begun, (args, kwargs) = self._begin_pass(module, (args, kwargs))
        nesting.inside = True
        try:
            output = original(module, *args, **kwargs)
        finally:
            nesting.inside = False
        self._process.module_calls += 1
        if begun and begun.await_gradient(output):
            self._record.passes.append(begun)
        return output

    def _begin_pass(self, module: nn.Module, inputs: Any) -> tuple[passes.Pass, Any]:
        self.close()
        locate = not self.synced or self.always_locate
        begun = passes.begin(module, inputs, locate=locate)
        if not locate or passes.is_known(begun.site, self.sites):
            given = self._on_training_pass(module, inputs)
            if given is not inputs:
                begun, inputs = passes.begin(module, given, locate=locate), given
        self._record.add_pass(begun)
        return begun, inputs

    def _on_training_pass(self, module: nn.Module | None, inputs: Any) -> Any:
        inputs = self._listener.on_training_pass(module, inputs)
        self.passes += 1
        return inputs

    def scale(self, original: Any, scaler: Any, outputs: Any) -> Any:
        self._scaled = (original(scaler, outputs), outputs)
        return self._scaled[0]

    def backward(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        process = self._process
        if process.nesting.inside or not process.is_trainer():
            return original(*args, **kwargs)
        with process.unwatched():
            self._before_backward(args[0] if args else kwargs.get("tensors"))
        process.nesting.inside = True  # activation checkpointing calls modules again
        try:
            return original(*args, **kwargs)
        finally:
            process.nesting.inside = False
            if not self.synced:
                passes.mark_depths(self._record.passes)

    def _before_backward(self, loss: Any) -> None:
        self.close()
        if not self.sites and (self.count or self._process.plan.resuming):
            self._on_training_pass(None, ())  # a script that calls no module
        if not self._started:
            self._start()
        if self.synced and not self._backward_seen:
            self._listener.on_first_backward(loss)
            self._process.channel.send(FirstBackward(self._cleared))
        self._backward_seen = True
        (scaled, unscaled), self._scaled = self._scaled, (None, None)
        loss = unscaled if loss is scaled else loss
        if isinstance(loss, Tensor) and loss.numel() == 1:
            self._record.losses.append(local(loss).detach())
        self._record.labels.append(self._labels)

    def zero_grad(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        record, process = self._record, self._process
        if not process.nesting.inside and not record.optimizers and process.is_trainer():
            self._cleared = True
            record.passes = [each for each in record.passes if not each.depth]
        return original(*args, **kwargs)

    def scaler_step(
        self, original: Any, scaler: Any, optimizer: Any, *rest: Any, **named: Any
    ) -> Any:
        result = original(scaler, optimizer, *rest, **named)
        state = getattr(scaler, "_per_optimizer_states", {}).get(id(optimizer), {})
        if any(local(found).item() for found in state.get("found_inf_per_device", {}).values()):
            self.stepped(optimizer)
            self._record.skipped = True
        return result

    def stepped(self, optimizer: Any) -> None:
        if self._process.nesting.in_watcher:
            return
        with self._process.unwatched():
            if not self._record.losses and only_creates_slots(optimizer):
                return
            if not (self._started and self._process.trains):
                self._start()
            self._listener.before_update()
            # An update lasts until some parameters are stepped again, so that a wrapper and its
            # inner optimizer, or the two optimizers of a GAN, make one.
            held = {id(parameter) for parameter in held_parameters(optimizer)[:1]}
            if not self._record.optimizers and (not self._stepped or held <= self._stepped):
                self._count_update(optimizer)
            self._stepped |= held
            self._record.add_step(optimizer)
        self._listener.after_step()

    def _count_update(self, optimizer: Any) -> None:
        self.sites_at_step = len(self.sites)
        self.count, self.passes, self._stepped = self.count + 1, 0, set()
        if self.count == 1:
            self._process.check_alone()
            slots = getattr(optimizer, "state", {}).values()
            steps = [each["step"] for each in slots if isinstance(each, dict) and "step" in each]
            self._process.channel.send(FirstUpdate(max(map(int, steps), default=None)))
        self._listener.on_step(self.count)

    def _start(self) -> None:
        self._started = True
        self._process.claim()
        self._process.channel.send(Started(checksum(self._record.tensors()[0])))
        self._listener.on_start()

    def close(self, *, last: bool = False) -> None:
        """End the record. Not at the step itself: wrappers and averages do their part after it."""
        if not self._record.optimizers:
            return
        record, self._record = self._record, self._record.following()
        if not self.synced:
            reached = (each.site[: each.depth or 2] for each in record.passes if each.reached)
            self.sites += [site for site in reached if site not in self.sites]
        self._listener.on_update(record, last)


def only_creates_slots(optimizer: Any) -> bool:
    """`torch.distributed.checkpoint` steps a fresh optimizer with zero gradients and lr 0."""
    if any(group.get("lr", 1) != 0 for group in optimizer.param_groups):
        return False
    gradients = (p.grad for p in held_parameters(optimizer) if p.grad is not None)
    return not any(local(gradient).to_dense().any() for gradient in gradients)


def _is_traced() -> bool:
    """Under `jit.trace`, `export` or `vmap` a tensor is a stand-in without data of its own."""
    return (
        bool(torch._C._get_tracing_state())
        or torch._C._are_functorch_transforms_active()
        or torch.compiler.is_compiling()
    )
