"""From a finished recording to a Learner, its batches and its probe, with their proof."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from trainmem.learner.batches import private_copy
from trainmem.learner.borrowing import as_in_training
from trainmem.learner.outputs import kind_of_outputs
from trainmem.learner.probe import is_normalised, unmasked
from trainmem.learner.scoring import evaluating
from trainmem.measure.tapes.calls import Player, Program
from trainmem.measure.tapes.proving import feedback
from trainmem.measure.tapes.proving.obstacles import find_obstacle
from trainmem.measure.tapes.proving.rerun import Rerun
from trainmem.measure.tapes.proving.verdict import ReplayVerdict, agreed
from trainmem.measure.tapes.recording.cutting import cut, make_steady
from trainmem.measure.tapes.replaying.learner import Parts, ReplayLearner
from trainmem.measure.tapes.replaying.passes import (
    PredictionSource,
    find_source,
    loss_site,
    passes_of,
)
from trainmem.measure.tapes.replaying.predictions import MOST_GATHERED, Predictor
from trainmem.measure.tapes.replaying.replay import RecordedUpdate, TapeReplay
from trainmem.measure.tapes.replaying.rows import allow_dealing
from trainmem.measure.tapes.replaying.schedule import RecordedSchedule, own_schedulers, table_of
from trainmem.measure.tapes.session import Session
from trainmem.observe.compat.pytorch import saves_tensors_plainly
from trainmem.report.text import first_few, sentences
from trainmem.state.ranks import gathered, in_lockstep, rank_and_count


@dataclass
class Captured:
    learner: ReplayLearner
    updates: list[RecordedUpdate]
    probe: list[RecordedUpdate]
    verdict: ReplayVerdict


class Recording:
    """The tapes of a session that has been detached."""

    def __init__(self, session: Session) -> None:
        assert session.recorder is not None
        self.session = session
        self.recorder = session.recorder
        self.holdings = self.recorder.holdings
        self.recorder.slots.clear()
        self.opening, self.tapes = cut(self.recorder)
        self.table = table_of(self.tapes, self.recorder.rates)
        self.signatures = list(map(feedback.signature, self.tapes, self.table))
        self.schedule = RecordedSchedule(self.holdings.optimizers, self.table)
        self.replay = TapeReplay(self.tapes)
        self.replay.flips = list(session.flips)
        self.remarks: list[str] = []

    def rewind(self) -> None:
        """To the end of update `at`."""
        self.holdings.rewind()
        self.replay.position.updates = 0
        self.schedule.load_state_dict({"position": 0})
        self.schedule.apply()
        if not self.replay.obstacle:
            Player(own_rng=True).play(Program(self.opening))

    def captured(self, changed_run: Sequence[feedback.Signature] | None = None) -> Captured:
        """`changed_run` has the tapes of a second run, whose state was changed."""
        device = next(iter(self.holdings.trained.values())).device
        with in_lockstep(), as_in_training(device.type), saves_tensors_plainly():
            try:
                return self._captured(changed_run)
            finally:
                self.rewind()

    def _captured(self, changed_run: Sequence[feedback.Signature] | None) -> Captured:
        holdings, replay = self.holdings, self.replay
        changed = holdings.changed()
        optimizers = [holdings.optimizers[index] for index in sorted(self.recorder.rates.stepped)]
        verdict = find_obstacle(self.recorder, self.opening, self.tapes)
        replay.obstacle = verdict.reason
        steady = make_steady(self.tapes)
        self.rewind()
        of_script = own_schedulers(holdings, self.table, optimizers)
        replay.schedulers = of_script or ([self.schedule] if any(self.table) else [])
        self.rewind()
        updates = [RecordedUpdate.of(tape, tape.calls) for tape in self.tapes]
        if not replay.obstacle:
            rerun = Rerun(holdings, replay, updates, self.rewind, self.session.course)
            verdict = self._checked(rerun, changed_run)
            self.rewind()
        parts = Parts(holdings, optimizers, [key for keys in gathered(changed) for key in keys])
        predictor = Predictor(
            replay, list(holdings.roots.values()), parts.frozen, PredictionSource("", "")
        )
        learner = parts.learner(replay, predictor)
        count = self.session.updates
        probe = updates[count:]
        if not replay.obstacle:
            try:
                probe = self._prepare(learner, predictor, updates)
            except Exception:
                if verdict.faithful != "no":
                    raise
                replay.obstacle = verdict.reason
        if steady:
            self.remarks.append(
                f"A number at {first_few(dict.fromkeys(call.line for call in steady), 3)} rises or "
                "falls steadily, so it was taken for a schedule and goes by position."
            )
        learner.capture = self._description(verdict, predictor, learner)
        return Captured(learner, updates[:count], probe, verdict)

    def _checked(
        self, rerun: Rerun, changed_run: Sequence[feedback.Signature] | None
    ) -> ReplayVerdict:
        verdict = rerun.check()
        if verdict.faithful == "no":
            return verdict
        second = self._second_check(rerun, changed_run) if changed_run else None
        second = second or agreed(self._by_source(reran=bool(changed_run)))
        if second.faithful != "yes":
            return second
        return verdict._replace(reason=sentences(verdict.reason, second.reason))

    def _second_check(
        self, rerun: Rerun, changed_run: Sequence[feedback.Signature]
    ) -> ReplayVerdict | None:
        """None if the two runs cannot be compared."""
        ignored: set[str] = set()
        while True:
            on_this_rank = feedback.first_difference(self.signatures, changed_run, ignored)
            differences = [difference for difference in gathered(on_this_rank) if difference]
            if not differences:
                break
            index, entry = min(differences)
            if (
                entry.kind == "setting"
                and entry.name not in ignored
                and self._is_unread(entry.name, rerun)
            ):
                ignored.add(entry.name)  # the script only notes a value on its model
            elif index < feedback.UNCHANGED:
                return None
            else:
                return agreed(
                    feedback.came_back(entry, self.tapes[index].update, self.session.suspects)
                )
        if min(len(self.signatures), len(changed_run)) <= feedback.UNCHANGED + 2:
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
            call.function = lambda value: None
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
            "A second run could not tell, since two runs of the script already differ in their "
            "data or their numbers; seed all of its generators."
            if reran
            else "`trainmem measure` tests that with a second run."
        )
        return ReplayVerdict(
            "unknown",
            f"A value leaves the model at {first_few(suspects, 3)}, and may come back into the "
            f"step, where a replay would take it for a constant. {cure}",
            suspects[0],
        )

    def _prepare(
        self, learner: ReplayLearner, predictor: Predictor, updates: list[RecordedUpdate]
    ) -> list[RecordedUpdate]:
        """Find the predictions, and return the probe: one batch for each later pass."""
        site = loss_site(self.tapes)
        count = self.session.updates
        for update in updates:
            update.passes = passes_of(update.tape, self.recorder.slots.groups, site)
        later = [
            (update.tape, recorded_pass)
            for update in updates[count:]
            for recorded_pass in update.passes
        ]
        probe = [
            RecordedUpdate.of(tape, recorded_pass.calls)
            for tape, recorded_pass in later[: self.session.probe_passes]
        ]
        for batch, (_, recorded_pass) in zip(probe, later, strict=False):
            batch.passes = [recorded_pass]
        with evaluating(learner.modules.values()), predictor.reading():
            predictor.source = find_source(
                [batch.passes[0] for batch in probe], self.holdings.trained
            )
            values = later[0][1].outputs(Player(evaluating=True), predictor.source).numel()
            predictor.ranks = max(1, MOST_GATHERED // max(gathered(values)))
            for batch in (*probe, *(updates if rank_and_count()[1] == 1 else ())):
                if (labels := predictor.labels(batch.passes, of_all_ranks=True)) is not None:
                    batch["labels"] = labels
            allow_dealing(updates[:count], lambda rows: float(predictor.loss(None, rows)))
            outputs = unmasked(predictor.predict(None, private_copy(probe[0], learner.device)))
            self._choose_outputs(learner, probe[0], outputs)
        return probe

    def _choose_outputs(
        self, learner: ReplayLearner, batch: RecordedUpdate, outputs: torch.Tensor
    ) -> None:
        if outputs.shape[-1] > 1 and is_normalised(outputs):
            learner.outputs = "probabilities"
        else:
            kind = gathered(kind_of_outputs(learner, [batch], ()))[0]
            learner.outputs = "values" if kind.caution else kind.name
        learner.declares_outputs = True

    def _description(
        self, verdict: ReplayVerdict, predictor: Predictor, learner: ReplayLearner
    ) -> dict[str, Any]:
        at, count = self.session.at, self.session.updates
        line, _ = loss_site(self.tapes)
        ranks = rank_and_count()[1]
        return {
            **verdict._asdict(),
            "at": at,
            "updates": count,
            "probe": [at + count + 1, self.tapes[-1].update],
            "loss": line and line.line,
            "predictions": predictor.source.line or None,
            "outputs": learner.outputs,
            "ranks": ranks,
            "probe_ranks": min(ranks, predictor.ranks),
            "remarks": self.remarks,
        }
