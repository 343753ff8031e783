"""Let a script train up to an update, and record those that follow."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from types import FrameType
from typing import Any

import torch

from trainmem.measure.tapes.calls import Kind
from trainmem.measure.tapes.proving import feedback
from trainmem.measure.tapes.proving.rerun import RerunCourse, sampled_checksums
from trainmem.measure.tapes.recording.between import Flips
from trainmem.measure.tapes.recording.evaluations import Evaluations, only_evaluated
from trainmem.measure.tapes.recording.holdings import Holdings
from trainmem.measure.tapes.recording.hooks import hook_clipping, hook_objects, hook_torch
from trainmem.measure.tapes.recording.recorder import Segment, TapeRecorder
from trainmem.measure.tapes.recording.spool import Spool
from trainmem.measure.tapes.window import HEAD
from trainmem.observe.compat.pytorch import eager, remove_mode
from trainmem.observe.listener import Listener
from trainmem.observe.observer import Observer
from trainmem.observe.patches import Patches

_MARKED = 16  # of a long recording's later updates, one in so many is compared with the replay


class Session(Listener):
    """`when_done` is called inside the training loop, once there is enough, and does not return.

    It records `updates`, and then as many more as `probe` asks for: updates, or else passes.
    """

    def __init__(
        self, at: int, updates: int, probe: tuple[int, int], when_done: Callable[[], Any]
    ) -> None:
        self.at = at
        self.updates = updates
        further, self._probe_passes = probe
        self.most = updates + further  # tapes
        self.is_long = False  # then only its head is checked call by call
        self.seeks_evaluation = False
        self.evaluations = Evaluations()
        self.spool = Spool(None)
        self.recorded = 0  # updates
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
        self._is_in_head = True
        self._later_passes = 0
        self._in_update: tuple[int | None, set[int]] = (None, set())  # its optimizers so far
        self._in_every_update: set[int] | None = None
        self.head = 0  # tapes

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
        segment = recorder.segments[-1]
        segment.skipped = self.observer.updates.record.skipped
        is_whole = self._count(segment)
        has_probe = self.recorded > self.updates and self._later_passes >= self._probe_passes
        self._is_done = is_whole and (self.recorded >= self.most or has_probe)
        self._close_segment(is_whole=is_whole, last=self._is_done)
        escapes = feedback.of_the_script(recorder.escapes)
        if self.changes_state:
            if is_whole and self.recorded == feedback.UNCHANGED:
                feedback.change_state(recorder.holdings)
        elif len(escapes) > self._examined:
            self._examined = len(escapes)
            self.suspects = feedback.may_come_back(escapes, self.outermost)

    def _count(self, segment: Segment) -> bool:
        """Returns whether all optimizers have now stepped that every earlier update had."""
        update, stepped = self._in_update
        if segment.update != update:
            if update is not None:
                so_far = self._in_every_update
                self._in_every_update = stepped if so_far is None else so_far & stepped
            self._in_update = segment.update, set()
        self._in_update[1].update(segment.rates)
        self.recorded = max(self.recorded, (segment.update or 0) - self.at)
        if self.recorded > self.updates:
            self._later_passes += sum(call.kind == "backward" for call in segment.calls)
        return (self._in_every_update or set()) <= self._in_update[1]

    def _close_segment(self, *, is_whole: bool, last: bool) -> None:
        recorder = self._hook()
        segment = recorder.segments[-1]
        recorder.end_segment()
        if self._is_in_head:
            self.head = self.recorded
            self._is_in_head = not (last or (self.is_long and is_whole and self.recorded >= HEAD))
            recorder.takes_samples = self._is_in_head
            self.course.mark(recorder.holdings, last=not self._is_in_head)
        elif last or (is_whole and self.recorded % _MARKED == 0):
            checksums = sampled_checksums(recorder.holdings)
            self.course.later_marks[segment.calls[-1]] = (self.at + self.recorded, checksums)
        self._put_away(segment)

    def _put_away(self, segment: Segment) -> None:
        """Send its data to the spool, and drop what only an evaluation read."""
        groups = self._hook().slots.groups
        if any(call.caller for call in segment.calls):
            if self.seeks_evaluation:
                self.evaluations.look_at(segment, groups)
            for load in only_evaluated(segment.calls, groups):
                load.constant = None
        elif self.seeks_evaluation and self.recorded <= 1:
            self.evaluations.look_at(segment, groups)
        self.spool.keep(call.constant for call in segment.calls if call.constant)

    def finish(self) -> None:
        """Also where the script has ended before the recording had all that it wanted."""
        recorder = self.recorder
        if not (recorder and recorder.segments):
            return
        if recorder.segments[-1].update and not self._is_done:
            self._count(recorder.segments[-1])
            self._close_segment(is_whole=True, last=True)
        elif self.seeks_evaluation:
            self.evaluations.look_at(recorder.segments[-1], recorder.slots.groups)
