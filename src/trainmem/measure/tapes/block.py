"""`tm.capture`: record the updates of any training that runs inside a `with` block."""

import traceback
from typing import Any

from trainmem.errors import InputError, warn
from trainmem.learner.learner import Learner
from trainmem.measure.tapes.captured import Branching, Captured, replaying
from trainmem.measure.tapes.proven import Recording
from trainmem.measure.tapes.session import Session
from trainmem.measure.tapes.window import USUAL_UPDATES, check_window, probe_size, too_short
from trainmem.observe.discovery.frames import stack


class _Enough(BaseException):
    """Leaves the training loop. It is no Exception, so that the loop does not catch it."""


class Capture:
    def __init__(self, at: int, updates: int) -> None:
        check_window(at, updates)
        self._session = Session(at, updates, probe_size(updates), self._leave)
        self._captured: Captured | None = None
        self._entered = False

    def _leave(self) -> None:
        self._session.detach()
        raise _Enough

    def __enter__(self) -> "Capture":
        if self._entered:
            raise InputError("A capture records once; call tm.capture again for another.")
        self._entered = True
        self._session.outermost = stack()[0]
        self._session.attach()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> bool:
        session = self._session
        session.detach()
        if error is not None and not isinstance(error, _Enough):
            return False
        traceback.clear_frames(trace)  # or an older torch's `checkpoint` keeps its hooks on
        if session.error:
            raise session.error
        session.finish()
        if session.recorded <= session.updates:
            raise too_short(session.at, session.updates, session.observer.updates.count)
        recording = Recording(session)
        with replaying(recording):
            try:
                recording.prove()
                self._captured = Branching(recording).at(session.at, session.updates)
            finally:
                recording.rewind()
        if self.faithful != "yes":
            doubt = "is not" if self.faithful == "no" else "may not be"
            warn(f"The replay {doubt} the script's own step. {self.reason}")
        del self._session  # with its copy of the state
        return True

    @property
    def _result(self) -> Captured:
        if self._captured is None:
            raise InputError("The recording is ready only after its `with` block has ended.")
        return self._captured

    @property
    def learner(self) -> Learner:
        return self._result.learner

    @property
    def updates(self) -> list[Any]:
        return self._result.updates

    @property
    def probe(self) -> list[Any]:
        return self._result.probe

    @property
    def faithful(self) -> str:
        return self._result.verdict.faithful

    @property
    def reason(self) -> str:
        return self._result.verdict.reason


def capture(at: int, updates: int = USUAL_UPDATES) -> Capture:
    """Record the updates of the training that runs in a `with` block, to measure it as it is.

    The block is left once there is enough, and the model, optimizer and schedulers are then as
    they were after update `at`. On several ranks, every rank runs the block and the measurement.

    Args:
        at: The update after which to record, counted from the start of the block.
        updates: How many to record. Half as many further ones, and at least 8, give the probe.

    Returns:
        An object that has, after the block: a `learner` whose step replays an update; the
        `updates`, which serve as its batches; the `probe`; `faithful`, which is "yes", "no" or
        "unknown"; and the `reason` for that.

    Example:
        >>> import torch, trainmem as tm
        >>> model = torch.nn.Linear(4, 3)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        >>> with tm.capture(at=5, updates=4) as run:
        ...     for x in torch.randn(1000, 8, 4):
        ...         optimizer.zero_grad()
        ...         torch.nn.functional.cross_entropy(model(x), x[:, :3].argmax(1)).backward()
        ...         optimizer.step()
        >>> run.faithful, run.updates
        ('yes', [<update 6>, <update 7>, <update 8>, <update 9>])
        >>> result = tm.impact(run.learner, lambda rng: run.updates, run.probe, repeats=2)
    """
    return Capture(at, updates)
