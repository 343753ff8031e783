"""Turns a script's forward passes, steps and file operations into rows, and finds the anchor.

The anchor is the first forward pass that trains after the save, or after the load.
"""

import atexit
import multiprocessing.util
import os
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn

from trainmem.script.actions.batches import Batches
from trainmem.script.actions.damage import Marks
from trainmem.script.actions.undo_save import SaveBlock, SaveUndoer
from trainmem.script.attach import SEVERAL_RANKS
from trainmem.script.process.channel import Channel
from trainmem.script.protocol import Plan
from trainmem.script.roles import Meeting
from trainmem.script.tracking import passes
from trainmem.script.tracking.checkpoints import Saves, is_checkpoint
from trainmem.script.tracking.lines import Tracer
from trainmem.script.tracking.updates import Row
from trainmem.state.checksums import checksum
from trainmem.state.optimizers import held_parameters


class _Nesting(threading.local):
    inside = False  # a module call, a backward pass or the watcher's own work
    own = False


class Watcher:
    def __init__(self, plan: Plan, channel: Channel) -> None:
        self.plan, self.channel = plan, channel
        self.saves, self.batches = Saves(Path(plan.dir)), Batches(plan)
        self.meeting, self.marks = Meeting(plan, channel, self.batches), Marks(plan.out)
        self.tracer, self.block = Tracer(self._on_line), SaveBlock()
        self.undoer = SaveUndoer(plan, channel, self._working) if plan.save_block else None
        self.nesting = _Nesting()
        self.row, self.sites = Row(), list(plan.sites)
        self.reads: set[str] = set()
        self.updates = 0
        self.anchor: int | None = None  # the number of updates before it
        self.compared = 0  # rows since the anchor
        self.trainer: tuple[int, int] | None = None  # the process and the thread that train
        self._round: set[int] = set()
        self._sites_at_step = 0
        self._backward_seen = self._cleared = self._finished = False

    @contextmanager
    def _working(self) -> Iterator[None]:
        """The watcher's own work is not watched, and its failure is never the script's."""
        nesting = self.nesting
        before, nesting.inside, nesting.own = (nesting.inside, nesting.own), True, True
        try:
            yield
        except Exception:
            self.channel.halt("broken", reason=traceback.format_exc())
        finally:
            nesting.inside, nesting.own = before

    def _is_trainer(self) -> bool:
        if self.trainer is None:
            return torch.utils.data.get_worker_info() is None
        return self.trainer == (os.getpid(), threading.get_ident()) and not self._finished

    # Files

    def on_write(self, path: Path) -> None:
        if self.nesting.own or self.plan.resuming:
            return
        self.saves.touched.add(path)
        if self.trainer is None:
            return
        if not self._is_trainer():
            self.saves.in_background.add(path)
        elif self.undoer:
            self.undoer.wrote = True
        elif self.anchor is None and self.updates >= self.plan.after:
            self.block.see_write(path)
            self.tracer.start()

    def on_read(self, path: Path) -> None:
        if self.plan.resuming and self.anchor is None and not self.nesting.own:
            with self._working():
                if is_checkpoint(path) and self._is_trainer():
                    self.reads.add(self.saves.name(path))
                    self.tracer.start(self.plan.functions)

    def check_destination(self, file: Any) -> None:
        """Without {dir} anywhere, a save would only litter the user's folder."""
        named = isinstance(file, str | os.PathLike)
        if named and not self.plan.knows_dir and not self.nesting.own and not Path(file).exists():
            self.channel.refuse(
                f"The script saves to {Path(file).absolute()}, where the audit cannot give each "
                "run its own copy; send its output to {dir}, or pass --cwd {dir}."
            )

    def _on_line(self, frame: FrameType, place: list[Any]) -> None:
        if self._is_trainer() and (self.plan.join or self.plan.repair):
            with self._working():
                self.meeting.on_line(frame, place)

    # Training

    def call(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        nesting = self.nesting
        if nesting.inside:
            return original(module, *args, **kwargs)
        begun = None
        if torch.is_grad_enabled() and self._is_trainer() and not _is_transformed():
            with self._working():
                begun, (args, kwargs) = self._begin_pass(module, (args, kwargs))
        nesting.inside = True
        try:
            output = original(module, *args, **kwargs)
        finally:
            nesting.inside = False
        if self.undoer:
            self.undoer.evaluated = True
        if begun and begun.await_gradient(output):
            self.row.passes.append(begun)
        return output

    def _begin_pass(self, module: nn.Module, inputs: Any) -> tuple[passes.Pass, Any]:
        self._close_row()
        locate = self.anchor is None or self.batches.needed
        begun = passes.begin(module, inputs, locate=locate)
        if not locate or passes.is_known(begun.site, self.sites):
            given = self.batches.on_pass(self._before_training(module, inputs))
            if given is not inputs:
                begun, inputs = passes.begin(module, given, locate=locate), given
        self.row.add_pass(begun)
        return begun, inputs

    def _before_training(self, module: nn.Module | None, inputs: Any) -> Any:
        if self.plan.resuming:
            return inputs if self.anchor is not None else self._meet(module, inputs)
        if not self.saves.touched:
            return inputs
        files = self._report_save()
        if files and self.anchor is None and self.updates >= self.plan.after:
            return self._meet(module, inputs, files)
        self.tracer.stop()
        self.block, self.saves.stepped_since = SaveBlock(), False
        return inputs

    def _report_save(self) -> list[str]:
        if files := self.saves.written():
            self.channel.send("save", update=self.updates, files=files)
        return files

    def _meet(self, module: nn.Module | None, inputs: Any, files: list[str] | None = None) -> Any:
        self._claim()
        paths = {self.saves.folder / name for name in files or ()}
        self.anchor, self.row = self.updates, Row()
        self._backward_seen = self._cleared = False
        self.channel.send(
            "anchor",
            update=self.updates,
            files=files or sorted(self.reads),
            lines=self.tracer.stop(),
            sites=self.sites,
            in_background=bool(paths & self.saves.in_background),
            within_update=self.saves.stepped_since,
            new_site=len(self.sites) > self._sites_at_step,
            block=self.block.locate(paths),
        )
        inputs = self.meeting.at_anchor(inputs)
        self.marks.begin(module, inputs)
        if self.meeting.is_reference:
            self.marks.keep_inputs()
        return inputs

    def backward(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.nesting.inside or not self._is_trainer():
            return original(*args, **kwargs)
        with self._working():
            self._close_row()
            if not self.sites and (self.updates or self.plan.resuming):
                self._before_training(None, ())  # a script that calls no module
            if self.trainer is None:
                self._start()
            if self.anchor is not None and not self._backward_seen:
                self.marks.see_loss(args[:1])
                self.channel.send("backward", cleared=self._cleared)
            self._backward_seen = True
        self.nesting.inside = True  # activation checkpointing calls modules again
        try:
            return original(*args, **kwargs)
        finally:
            self.nesting.inside = False
            if self.anchor is None:
                passes.mark_depths(self.row.passes)

    def zero_grad(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self.nesting.inside and not self.row.optimizers and self._is_trainer():
            self._cleared = True
            self.row.passes = [each for each in self.row.passes if not each.depth]
        return original(*args, **kwargs)

    def scaler_step(
        self, original: Any, scaler: Any, optimizer: Any, *rest: Any, **named: Any
    ) -> Any:
        result = original(scaler, optimizer, *rest, **named)
        state = getattr(scaler, "_per_optimizer_states", {}).get(id(optimizer), {})
        if any(found.item() for found in state.get("found_inf_per_device", {}).values()):
            self.stepped(optimizer)
            self.row.skipped = True
        return result

    def stepped(self, optimizer: Any) -> None:
        if self.nesting.own:
            return
        with self._working():
            if self.trainer is None or self.trainer[0] != os.getpid():
                self._start()
            if self.plan.resuming and self.anchor is None:
                self._meet(None, ())
            # An update lasts until some parameters are stepped again, so that a wrapper and its
            # inner optimizer, or the two optimizers of a GAN, make one.
            held = {id(parameter) for parameter in held_parameters(optimizer)[:1]}
            if not self.row.optimizers and (not self._round or held <= self._round):
                self._count_update(optimizer)
            self._round |= held
            self.row.add_step(optimizer)

    def _count_update(self, optimizer: Any) -> None:
        if not self.updates:
            self._report_save()  # one from before training is never the one to audit
        elif self.saves.touched and self.saves.pending():
            self.saves.stepped_since = True
        self._sites_at_step = len(self.sites)
        self.updates, self._round = self.updates + 1, set()
        if self.updates == 1:
            self._claim_file()
            slots = getattr(optimizer, "state", {}).values()
            counts = {int(s["step"]) for s in slots if isinstance(s, dict) and "step" in s}
            self.channel.send("first", optimizer_count=max(counts, default=None))
        if self.undoer:
            self.undoer.on_update(self.updates)

    def _start(self) -> None:
        self._claim()
        self.channel.send("start", weights=checksum(self.row.tensors()[0]))
        self.meeting.at_start()

    def _claim(self) -> None:
        if self.trainer is None or self.trainer[0] != os.getpid():
            self.trainer = (os.getpid(), threading.get_ident())
            atexit.register(self._at_exit)
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=100)  # skips atexit

    def _claim_file(self) -> None:
        distributed = torch.distributed
        joined = distributed.is_available() and distributed.is_initialized()
        try:
            Path(self.plan.out, "claimed").touch(exist_ok=False)
        except FileExistsError:
            self.channel.refuse(
                "More than one process of the command steps an optimizer (more than one rank, or "
                "several stages), which the audit does not support; audit one process."
            )
        if joined and distributed.get_world_size() > 1:
            self.channel.refuse(SEVERAL_RANKS)

    # Rows

    def _close_row(self, *, at_exit: bool = False) -> None:
        """Not at the step itself: wrappers and averages do their part after it."""
        if not self.row.optimizers:
            return
        row, self.row = self.row, self.row.following()
        fields, weights = row.checksums()
        if self.anchor is None:
            known = (each.site[: each.depth or 2] for each in row.passes if each.reached)
            self.sites += [site for site in known if site not in self.sites]
            self.channel.send("early row", update=self.updates, **fields)
            return
        self.compared += 1
        averages = self.meeting.averages
        fields["averages"] = averages.checksums(weights, saved=bool(self.saves.pending()))
        self.channel.send("row", update=self.updates, moving=sorted(averages.moving), **fields)
        if self._measures_damage:
            self.marks.see_row(self.compared, row, self.plan.rows)
        if at_exit:
            return
        self.meeting.after_row(self.compared)
        plan = self.plan
        enough = plan.steps is not None and self.updates >= self.anchor + plan.steps
        if enough or (plan.rows is not None and self.compared >= plan.rows + plan.ends):
            self._finish()
            self.channel.halt("bounded")

    @property
    def _measures_damage(self) -> bool:
        return self.meeting.is_reference or (self.plan.resuming and not self.plan.repair)

    def _finish(self) -> None:
        self._finished = True
        if self.compared and self._measures_damage:
            self.marks.keep(self.compared)
            if self.plan.reference:
                self.channel.send("damage", **self.marks.damage(self.plan.reference))

    def _at_exit(self) -> None:
        if self.trainer and self.trainer[0] == os.getpid() and not self._finished:
            with self._working():
                self.tracer.stop()
                self._close_row(at_exit=True)
                self._report_save()
                self._finish()


def _is_transformed() -> bool:
    """Under `jit.trace` or `vmap` a tensor is a stand-in without data of its own."""
    return bool(torch._C._get_tracing_state()) or torch._C._are_functorch_transforms_active()
