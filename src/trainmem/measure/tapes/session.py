"""Let a script train up to an update, and record those that follow."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from types import FrameType
from typing import Any

import torch

from trainmem.measure.tapes.calls import Kind
from trainmem.measure.tapes.proving import feedback
from trainmem.measure.tapes.proving.rerun import RerunCourse
from trainmem.measure.tapes.recording.between import Flips
from trainmem.measure.tapes.recording.holdings import Holdings
from trainmem.measure.tapes.recording.hooks import hook_clipping, hook_objects, hook_torch
from trainmem.measure.tapes.recording.recorder import TapeRecorder
from trainmem.measure.tapes.window import probe_size
from trainmem.observe.compat.pytorch import eager, remove_mode
from trainmem.observe.listener import Listener
from trainmem.observe.observer import Observer
from trainmem.observe.patches import Patches


class Session(Listener):
    """`when_done` is called inside the training loop, once there is enough, and does not return."""

    def __init__(self, at: int, updates: int, when_done: Callable[[], Any]) -> None:
        self.at = at
        self.updates = updates
        further, self.probe_passes = probe_size(updates)
        self.most = updates + further  # tapes
        self.changes_state = False  # for the second check
        self.observer = Observer(self, None, passes=False)
        self.recorder: TapeRecorder | None = None
        self._unhooked_recorder = TapeRecorder(self._at_boundary)
        self.course = RerunCourse()
        self.flips = Flips()
        self.suspects: list[str] = []  # lines at which a value leaves that may come back
        self.outermost: FrameType | None = None  # the frame with the `with` block
        self.error: Exception | None = None
        self._when_done = when_done
        self._patches = Patches()
        self._stance = ExitStack()
        self._stepped: dict[int, Any] = {}
        self._hooked: set[int] = set()
        self._examined = 0  # escapes
        self._is_done = False

    def attach(self) -> None:
        self.observer.attach()
        self.observer.patches.after_import("torch._dynamo", lambda _: self._stop_compiling())
        self._patches.around(torch.nn.Module, "train", self._on_train)
        hook_clipping(self._unhooked_recorder, self._patches)
        if not self.at:
            self._hook()

    def _on_train(self, *args: Any, **kwargs: Any) -> Any:
        return self.flips.on_train(self.observer.updates.count, *args, **kwargs)

    def during_load(self) -> AbstractContextManager[Any]:
        """A resume may use its model before it loads it. The recording begins after that."""
        recorder = self.recorder
        if recorder is None or self._stepped or not recorder.sees:
            return nullcontext()
        recorder.segments = []
        recorder.awaits_boundary = True
        return recorder.hidden()

    def _stop_compiling(self) -> None:
        self._stance.enter_context(eager())

    def detach(self) -> None:
        self._patches.undo()
        self.observer.detach()
        self._stance.close()
        self._unhooked_recorder.has_stopped = True
        if self.recorder:
            remove_mode(self.recorder)  # a call that was under way has put it back

    def _hook(self) -> TapeRecorder:
        if self.recorder is None:
            self.recorder = self._unhooked_recorder
            hook_torch(self.recorder, self._patches)
        return self.recorder

    def _hook_objects(self, optimizers: list[Any], scalers: list[Any]) -> None:
        hook_objects(self._hook(), self._patches, optimizers, scalers, self._hooked)

    def on_step(self, optimizer: Any, begins_update: bool) -> None:
        self._stepped[id(optimizer)] = optimizer
        count = self.observer.updates.count
        if count < self.at:
            return
        recorder = self._hook()
        recorder.awaits_boundary = True
        with recorder.hidden():
            if not recorder.segments:
                self._hook_objects([optimizer], [])  # its next step may run the pass, in a closure
            elif not self._is_done:
                recorder.segments[-1].update = count
                recorder.rates.on_step(optimizer)
                recorder.resets.on_step(optimizer)

    def on_error(self, error: Exception) -> None:
        self.error = error

    @property
    def recorded(self) -> list[int]:
        """The numbers of the updates."""
        segments = self.recorder.segments if self.recorder else []
        return sorted(
            {segment.update for segment in segments if segment.update and segment.update > self.at}
        )

    def _at_boundary(self, kind: Kind) -> None:
        recorder = self._hook()
        if self.error:
            raise self.error
        # One rank may evaluate or log alone, so the ranks meet only at a training pass.
        trains = torch.is_grad_enabled() and kind != "op"
        if not self._is_done:
            if self._starts_anew(recorder):
                self._begin(recorder)
                return
            self._end_segment(recorder)
        recorder.awaits_boundary = self._is_done
        if self._is_done and trains:
            self._when_done()

    def _starts_anew(self, recorder: TapeRecorder) -> bool:
        if len(recorder.segments) != 1:
            return not recorder.segments
        (first,) = recorder.segments
        if not any(call.kind == "step" for call in first.calls) and not self.at:
            self.at = 1  # the first step had begun before its optimizer could be found
        return first.update == self.at  # update `at` had a further step, as a GAN's has

    def _begin(self, recorder: TapeRecorder) -> None:
        if not (self._stepped or torch.is_grad_enabled()):
            return
        holdings = Holdings(self._stepped.values())
        if holdings.optimizers:
            self._hook_objects(holdings.optimizers, list(holdings.scalers.values()))
            recorder.begin(holdings)
            recorder.awaits_boundary = False

    def _end_segment(self, recorder: TapeRecorder) -> None:
        recorder.segments[-1].skipped = self.observer.updates.record.skipped
        is_whole = self._is_whole(recorder)
        count = len(self.recorded)
        self._is_done = is_whole and (
            count >= self.most or self._later_passes(recorder) >= self.probe_passes
        )
        self.close_segment(last=self._is_done)
        escapes = feedback.of_the_script(recorder.escapes)
        if self.changes_state:
            if is_whole and count == feedback.UNCHANGED:
                feedback.change_state(recorder.holdings)
        elif len(escapes) > self._examined:
            self._examined = len(escapes)
            self.suspects = feedback.may_come_back(escapes, self.outermost)

    def close_segment(self, *, last: bool) -> None:
        recorder = self._hook()
        recorder.end_segment()
        self.course.mark(recorder.holdings, last=last)

    def end_of_script(self) -> None:
        """It has ended before the recording had all that it wanted."""
        recorder = self.recorder
        if recorder and recorder.segments and recorder.segments[-1].update and not self._is_done:
            self.close_segment(last=True)

    def _is_whole(self, recorder: TapeRecorder) -> bool:
        """Have all optimizers stepped that every earlier update had?"""
        stepped: dict[int | None, set[int]] = {}
        for segment in recorder.segments:
            stepped.setdefault(segment.update, set()).update(segment.rates)
        *earlier, last = stepped.values()
        return not earlier or set.intersection(*earlier) <= last

    def _later_passes(self, recorder: TapeRecorder) -> int:
        later = [
            segment
            for segment in recorder.segments
            if (segment.update or 0) > self.at + self.updates
        ]
        return sum(call.kind == "backward" for segment in later for call in segment.calls)
