"""The tapes of a finished session, and the proof that they are the script's own steps."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch

from trainmem.learner.batches import private_copy
from trainmem.measure.tapes.calls import Player, Program
from trainmem.measure.tapes.proving import feedback, span
from trainmem.measure.tapes.proving.obstacles import find_obstacle
from trainmem.measure.tapes.proving.rerun import Rerun
from trainmem.measure.tapes.proving.verdict import YES, ReplayVerdict, agreed
from trainmem.measure.tapes.recording.cutting import cut, make_steady
from trainmem.measure.tapes.replaying.replay import RecordedUpdate, TapeReplay
from trainmem.measure.tapes.replaying.schedule import RecordedSchedule, own_schedulers, table_of
from trainmem.measure.tapes.session import Session
from trainmem.report.text import first_few, sentences
from trainmem.state.checksums import checksum
from trainmem.state.ranks import gathered

ChangedRun = Sequence[feedback.Signature]  # the tapes of a second run, whose state was changed


class Recording:
    """Of a session that has been detached. Call its methods within `replaying`."""

    def __init__(self, session: Session) -> None:
        assert session.recorder is not None
        self.session = session
        self.recorder = session.recorder
        self.holdings = self.recorder.holdings
        self.groups = self.recorder.slots.groups
        self.recorder.slots.clear()
        session.spool.close()
        self.opening, self.tapes = cut(self.recorder)
        self.table = table_of(self.tapes, self.recorder.rates)
        self.schedule = RecordedSchedule(self.holdings.optimizers, self.table)
        self.replay = TapeReplay(self.tapes, session.spool)
        self.replay.flips = list(session.flips)
        self.updates = [RecordedUpdate.of(tape, tape.calls) for tape in self.tapes]
        stepped = sorted(self.recorder.rates.stepped)
        self.optimizers = [self.holdings.optimizers[index] for index in stepped]
        self.verdict = YES
        self.remarks: list[str] = []
        self.cut_because = ""  # why the tapes end before the recording did
        self._is_exact = False
        self._unlike = "their data or their numbers"  # where two unchanged runs differ
        self._point = session.at

    @property
    def _head(self) -> int:
        return min(self.session.head, len(self.tapes))

    @property
    def rates(self) -> list[float]:
        fields = [field for field in self.table[0] if field[2] == "lr"][:1]
        return [float(row[field]) for field in fields for row in self.table if field in row]

    @property
    def fingerprint(self) -> str:
        course = self.session.course
        marks = [course.end, *(checksums for _, checksums in course.later_marks.values())]
        of_ranks = gathered([list(checksums.values()) for checksums in marks])
        return checksum(of_ranks) if self._is_exact else ""

    def rewind(self) -> None:
        """To the end of update `at`."""
        self.holdings.rewind()
        self.replay.position.updates = 0
        self._point = self.session.at
        self.schedule.load_state_dict({"position": 0})
        self.schedule.apply()
        if not self.replay.obstacle:
            Player(own_rng=True).play(Program(self.opening))

    def move_to(self, point: int) -> None:
        """To the end of that update, as the script made it."""
        if point < self._point:
            self.rewind()
        first = self.session.at
        if not self.replay.obstacle:
            with self.as_the_script():
                for update in self.updates[self._point - first : point - first]:
                    self.replay.step(None, private_copy(update, torch.device("cpu")))
        self._point = point

    def as_the_script(self) -> AbstractContextManager[None]:
        """Under noise no long course repeats, so only the first updates can be checked."""
        if not self._is_exact:
            return self.replay.drawing_as_the_script()
        sound = max(self._point, self.session.at + self._head)
        return span.following_the_script(self.replay, self.holdings, self.session.course, sound)

    def check_to_the_end(self) -> None:
        if self._is_exact and len(self.tapes) > self._head:
            try:
                self.move_to(self.tapes[-1].update)
            except span.LeftTheCourse as left:
                self.end_where_sound(left)
            self.rewind()

    def end_where_sound(self, left: span.LeftTheCourse) -> None:
        self._end_at(
            left.last_sound - self.session.at,
            "soon after that the script changes its state in a way that no replay sees",
        )
        self.rewind()

    def _end_at(self, count: int, reason: str) -> None:
        if count < len(self.tapes):
            del self.tapes[count:], self.updates[count:]
            self.cut_because = reason

    def needs_whole_check(self, changed_run: ChangedRun) -> bool:
        """May the script act on its own results later than the second run went?"""
        seen = len(changed_run)
        if seen >= len(self.tapes) - 1:
            return False
        is_new = not span.forms_of(self.tapes[seen:-1]) <= span.forms_of(self.tapes[:seen])
        follows_a_metric = any(hasattr(s, "best") for s in self.holdings.schedulers.values())
        return any(gathered(is_new or follows_a_metric or bool(self.session.suspects)))

    def prove(self, changed_run: ChangedRun | None = None) -> None:
        holdings, replay = self.holdings, self.replay
        self.changed = [key for keys in gathered(holdings.changed()) for key in keys]
        self._drop_the_teardown()
        compared = slice(len(changed_run) + 1 if changed_run else 0)
        self._signatures = list(map(feedback.signature, self.tapes[compared], self.table))
        self._find_obstacles()
        if steady := make_steady(self.tapes):
            self.remarks.append(
                f"A number at {first_few(dict.fromkeys(call.line for call in steady), 3)} rises or "
                "falls steadily, so it was taken for a schedule and goes by position."
            )
        self.rewind()
        of_script = own_schedulers(holdings, self.table, self.optimizers)
        replay.schedulers = of_script or ([self.schedule] if any(self.table) else [])
        self.rewind()
        if not replay.obstacle:
            head = self.updates[: self._head]
            rerun = Rerun(holdings, replay, head, self.rewind, self.session.course)
            self.verdict = self._checked(rerun, changed_run)
            self.rewind()

    def _drop_the_teardown(self) -> None:
        """A script that has trained may load its best weights, which no branch must follow."""
        is_new = not span.forms_of(self.tapes[-1:]) <= span.forms_of(self.tapes[:-1])
        if self.session.is_long and len(self.tapes) > 1 and any(gathered(is_new)):
            self.session.course.forget(self.tapes[-1].marks)
            self._end_at(len(self.tapes) - 1, "")

    def _find_obstacles(self) -> None:
        def obstacle(count: int) -> ReplayVerdict:
            return find_obstacle(self.recorder, self.opening, self.tapes[:count])

        self.verdict = obstacle(self._head)
        self.replay.obstacle = self.verdict.reason
        if not self.replay.obstacle and len(self.tapes) > self._head:
            sound = span.longest_prefix(self._head, len(self.tapes), lambda n: obstacle(n) == YES)
            if sound < len(self.tapes):
                self._end_at(sound, f"the next cannot be replayed. {obstacle(sound + 1).reason}")

    def _checked(self, rerun: Rerun, changed_run: ChangedRun | None) -> ReplayVerdict:
        verdict = rerun.check()
        self._is_exact = rerun.was_exact
        if verdict.faithful == "no":
            return verdict
        second = self._second_check(rerun, changed_run) if changed_run else None
        second = second or agreed(self._by_source(reran=bool(changed_run)))
        if second.faithful != "yes":
            return second
        return verdict._replace(reason=sentences(verdict.reason, second.reason))

    def _second_check(self, rerun: Rerun, changed_run: ChangedRun) -> ReplayVerdict | None:
        """None if the two runs cannot be compared."""
        ignored: set[str] = set()
        while True:
            on_this_rank = feedback.first_difference(self._signatures, changed_run, ignored)
            differences = [difference for difference in gathered(on_this_rank) if difference]
            if not differences:
                break
            index, entry = min(differences)
            if index >= len(self.tapes):
                break
            if (
                entry.kind == "setting"
                and entry.name not in ignored
                and self._is_unread(entry.name, rerun)
            ):
                ignored.add(entry.name)  # the script only notes a value on its model
            elif index < feedback.UNCHANGED:
                self._unlike = f"{feedback.what_differs(entry)} at {entry.line}"
                return None
            elif index >= self._head:
                follows = f"{feedback.what_differs(entry)} at {entry.line}"
                self._end_at(index, f"from there on {follows} follows the model's own results")
                break
            else:
                return agreed(
                    feedback.came_back(entry, self.tapes[index].update, self.session.suspects)
                )
        if min(len(self._signatures), len(changed_run)) <= feedback.UNCHANGED + 2:
            return None
        users_lines = feedback.users_own(self.recorder.escapes)
        if suspects := [line for line in self.session.suspects if line in users_lines]:
            self.remarks.append(
                f"A value leaves the model at {first_few(suspects, 3)}. It changed no update in "
                "either run, but if the script acts on it in a rare case, no branch does."
            )
        return ReplayVerdict(
            "yes", "In a second run with a changed state, the script made the same calls."
        )

    def _is_unread(self, name: str, rerun: Rerun) -> bool:
        calls = [call for tape in self.tapes for call in tape.calls]
        settings = {c: c.function for c in calls if (c.kind, c.name) == ("setting", name)}
        for call in settings:
            call.function = lambda *values: None
        is_unread = rerun.check().faithful == "yes"
        if not is_unread:
            for call, function in settings.items():
                call.function = function
        return is_unread

    def _by_source(self, *, reran: bool) -> ReplayVerdict:
        if not (suspects := self.session.suspects):
            return ReplayVerdict(
                "yes", "The script's source lets no value that leaves the model come back."
            )
        cure = (
            "A second run could not tell, since two runs of the script already differ in "
            f"{self._unlike}; seed all of its generators."
            if reran
            else "`trainmem measure` tests that with a second run."
        )
        return ReplayVerdict(
            "unknown",
            f"A value leaves the model at {first_few(suspects, 3)}, and may come back into the "
            f"step, where a replay would take it for a constant. {cure}",
            suspects[0],
        )
