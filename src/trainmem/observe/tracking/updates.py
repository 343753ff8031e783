"""Turn forward passes, backward passes and optimizer steps into one record for each update."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trainmem.observe.compat import pytorch
from trainmem.observe.frameworks import only_creates_slots
from trainmem.observe.listener import Listener
from trainmem.observe.places import Site
from trainmem.observe.tracking import passes
from trainmem.observe.tracking.graphs import CapturedUpdates
from trainmem.observe.tracking.records import UpdateRecord
from trainmem.observe.tracking.thread import TrainingThread
from trainmem.state.values import local


class UpdateTracker:
    """`going_on` is called whenever training goes on, before the listener hears of it."""

    def __init__(
        self,
        thread: TrainingThread,
        listener: Listener,
        going_on: Callable[[], None],
        *,
        sees_forward_passes: bool,
    ) -> None:
        self._sees_forward_passes = sees_forward_passes
        self._thread = thread
        self._listener = listener
        self._going_on = going_on
        self.count = 0  # of updates
        self.passes = 0  # that trained, since the last update
        self.module_calls = 0  # from outside any module, with or without gradients
        self.clearings = 0  # calls of zero_grad that came before their update's step
        # A pass trains if it comes from a site from which an earlier one got a gradient.
        self.sites: list[Site] = []
        self.sites_at_step = 0  # how many were known at the last update's step
        self.learns_sites = True
        self.checks_sites = True  # it takes time; without it, any pass with gradients counts
        self.keeps_rows = False  # and rates
        self.record = UpdateRecord()
        self._stepped: set[int] = set()  # the first parameter of each optimizer in this update
        self._scaled: tuple[Any, Any] = (None, None)  # the last loss, with its scale and without
        self.loss_scale: Tensor | None = None  # of the last scaler that scaled a loss
        self._started = False
        self._steps = 0  # of any optimizer
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._built: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.graphs = CapturedUpdates()

    @property
    def optimizers(self) -> list[Any]:
        """Those that have stepped and are still alive, in the order of their first steps."""
        return list(self._optimizers.values())

    @property
    def built(self) -> list[Any]:
        """All optimizers that are alive, as far as they are known."""
        return list({**self._built, **self._optimizers}.values())

    def on_param_group(self, optimizer: Any, *_: Any, **__: Any) -> None:
        self._built[id(optimizer)] = optimizer

    @property
    def is_accumulating(self) -> bool:
        """Has a backward pass come since the last step of any optimizer?"""
        return bool(self.record.losses) and not self.record.optimizers

    def call(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        nesting = self._thread.nesting
        if nesting.inside:
            return original(module, *args, **kwargs)
        begun = None
        if torch.is_grad_enabled() and self._thread.is_current() and not pytorch.is_traced():
            with self._thread.unobserved():
                begun, (args, kwargs) = self._begin_pass(module, (args, kwargs))
        nesting.inside = True
        try:
            output = original(module, *args, **kwargs)
        finally:
            nesting.inside = False
        self.module_calls += 1
        if begun:
            with self._thread.unobserved():
                if begun.await_gradient(output):
                    self.record.passes.append(begun)
        return output

    def _begin_pass(self, module: nn.Module, inputs: Any) -> tuple[passes.Pass, Any]:
        self.close()
        locate = self.checks_sites
        begun = passes.begin(module, inputs, locate=locate)
        if not locate or passes.is_known(begun.site, self.sites):
            replaced = self._on_training_pass(module, inputs)
            if replaced is not inputs:
                inputs = replaced
                begun = passes.begin(module, inputs, locate=locate)
        if self.keeps_rows:
            begun.rows = passes.row_checksums(inputs)
        self.record.add_pass(begun)
        return begun, inputs

    def _on_training_pass(self, module: nn.Module | None, inputs: Any) -> Any:
        self._going_on()
        inputs = self._listener.before_pass(module, inputs)
        self.passes += 1
        return inputs

    def scale(self, original: Any, scaler: Any, outputs: Any) -> Any:
        self._scaled = (original(scaler, outputs), outputs)
        self.loss_scale = pytorch.scale_of(scaler)
        return self._scaled[0]

    def backward(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        thread = self._thread
        if thread.nesting.inside or not thread.is_current() or pytorch.is_building_a_graph():
            return original(*args, **kwargs)
        with thread.unobserved():
            loss = args[0] if args else kwargs.get("tensors")
            if pytorch.is_capturing():
                self.graphs.add_loss(self._unscaled(loss))
            else:
                self._before_backward(loss)
        try:
            thread.nesting.inside = True  # activation checkpointing calls modules again
            return original(*args, **kwargs)
        finally:
            thread.nesting.inside = False
            if self.learns_sites and self.record.passes:
                with thread.unobserved():
                    passes.mark_depths(self.record.passes)

    def _before_backward(self, loss: Any) -> None:
        self.close()
        if not self._sees_forward_passes:
            self.passes += 1
        elif not self.sites and (self.count or not self.record.passes):
            self._on_training_pass(None, ())  # a script that calls no module
        self._start()
        self._listener.before_backward(loss)
        if (unscaled := self._unscaled(loss)) is not None:
            self._keep_loss(unscaled)

    def _unscaled(self, loss: Any) -> Tensor | None:
        """None unless it is one number."""
        scaled, unscaled = self._scaled
        self._scaled = (None, None)
        if isinstance(loss, list | tuple) and len(loss) == 1:  # as from a pipeline's last stage
            (loss,) = loss
        loss = unscaled if loss is scaled else loss
        return local(loss).detach() if isinstance(loss, Tensor) and loss.numel() == 1 else None

    def _keep_loss(self, loss: Tensor) -> None:
        # A CUDA graph writes each of its losses to the same place.
        self.record.losses.append(loss if loss.is_cpu else loss.clone())

    def on_zero_grad(self, *_: Any, **__: Any) -> None:
        record = self.record
        if not self._thread.nesting.inside and not record.optimizers and self._thread.is_current():
            self.clearings += 1
            # A pass that has had its backward pass has just lost its gradient.
            record.passes = [begun for begun in record.passes if not begun.depth]

    def scaler_step(
        self, original: Any, scaler: Any, optimizer: Any, *rest: Any, **named: Any
    ) -> Any:
        """An update that the scaler skips counts too. To ask it would wait for the device."""
        steps = self._steps
        result = original(scaler, optimizer, *rest, **named)
        if self._is_training() and not pytorch.is_capturing():
            with self._thread.unobserved():
                flags = pytorch.overflow_flags(scaler, optimizer)
                if flags and self._steps == steps:
                    self._on_step(optimizer)
                self.record.overflows += flags
        return result

    def _is_training(self) -> bool:
        thread = self._thread
        return not (thread.finished or thread.nesting.in_observer or pytorch.is_building_a_graph())

    def before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        """With `torch.func`, or gradients set by hand, the step is the only sign of training."""
        record = self.record
        if record.losses or self.sites or record.passes:
            return
        if kwargs.get("closure") or args[1:] or pytorch.is_capturing():
            return
        if self._is_training() and self._thread.is_current() and not self._thread.nesting.inside:
            with self._thread.unobserved():
                if not only_creates_slots(optimizer):
                    self._before_backward(None)

    def stepped(self, optimizer: Any, *_: Any) -> None:
        if not self._is_training():
            return
        with self._thread.unobserved():
            if pytorch.is_capturing():
                self.graphs.add_step(optimizer)
            elif self.record.losses or not only_creates_slots(optimizer):
                self._on_step(optimizer)

    def replay(self, original: Any, graph: Any) -> None:
        """Around the replay of a CUDA graph, which stands for the calls that were captured."""
        captured = self.graphs.of(graph)
        if captured is None or self._thread.nesting.inside or not self._thread.is_current():
            original(graph)
            return
        with self._thread.unobserved():
            if captured.losses or not self.record.losses:
                self._before_backward(None)
        original(graph)
        with self._thread.unobserved():
            for loss in captured.losses:
                self._keep_loss(loss)
            for optimizer in captured.optimizers:
                self._on_step(optimizer)

    def _on_step(self, optimizer: Any) -> None:
        self._start()
        self._steps += 1
        if id(optimizer) not in self._optimizers:
            self._optimizers[id(optimizer)] = optimizer
        # An update lasts until some parameters are stepped again, so that a wrapper and its
        # inner optimizer, or the two optimizers of a GAN, make one.
        first = _first_parameter(optimizer)
        again = not self._stepped or first <= self._stepped
        if begins_update := again and not self.record.optimizers:
            self.sites_at_step = len(self.sites)
            self.count += 1
            self.passes = 0
            self._stepped = set()
        self._stepped |= first
        self._listener.on_step(optimizer, begins_update)
        self.record.optimizers.append(optimizer)
        if self._sees_forward_passes:
            self.record.describe_step(optimizer)
        if self.keeps_rows:
            self.record.rates += [float(group.get("lr") or 0) for group in optimizer.param_groups]

    def _start(self) -> None:
        if not (self._started and self._thread.in_this_process):
            self._started = True
            self._thread.claim()
            self._going_on()
            self._listener.on_start(self.record)

    def close(self) -> None:
        """End the record. Not at the step itself: wrappers and averages do their part after it."""
        record = self.record
        if not record.optimizers:
            return
        if not self._sees_forward_passes:
            self.record = UpdateRecord()
            return
        self.record = record.following()
        for begun in record.passes if self.learns_sites else ():
            if begun.reached and begun.site_in_step not in self.sites:
                self.sites.append(begun.site_in_step)
        self._listener.on_update(record)


def _first_parameter(optimizer: Any) -> set[int]:
    """Its id, or none if the optimizer holds no parameter."""
    for group in optimizer.param_groups:
        if group["params"]:
            return {id(group["params"][0])}
    return set()
