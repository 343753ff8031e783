"""The built-in changes of `impact`: the ways in which a checkpoint loses or shrinks state."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import DataLoader

from trainmem.learner.editing import checkpoint_bytes, edited
from trainmem.learner.learner import Learner
from trainmem.learner.loop import LoopEngine
from trainmem.learner.phase import Draw, Phase, scaled, window
from trainmem.learner.settings import Setting
from trainmem.learner.source import NAME
from trainmem.measure.changes import compression
from trainmem.measure.results.excess import UNCHANGED, UNREAD
from trainmem.measure.runner.measurement import Branches
from trainmem.state.carriers import Key
from trainmem.state.inventory import helper_adapters, source_helpers
from trainmem.state.objects import adapter_for
from trainmem.state.optimizers import FIRST_MOMENTS, SECOND_MOMENTS, is_stock
from trainmem.state.rng import seed_for
from trainmem.state.snapshot import State, capture, restore
from trainmem.state.values import copied, map_leaves, tensors

REBUILD_BATCHES = 10
DATA = "data"  # the name of the phase


class Start(NamedTuple):
    """How a changed branch begins."""

    state: State
    bytes_saved: int = 0
    warm: bool = False
    redraws: bool = False
    note: str = ""


class Change(NamedTuple):
    start: Callable[[Branches], Start]
    applies: Callable[[LoopEngine], Any] = lambda loop: True
    needs: str = ""  # completes "... needs"
    settings: Sequence[Setting] = ()
    batchable: bool = True


def warmed_up(phase: Phase, warmup: int | None, accumulate: int) -> Phase:
    ramp = warmup or max(2, len(phase) // accumulate // 10)
    return scaled(phase, [min(1, (batch // accumulate + 1) / ramp) for batch in range(len(phase))])


def by_function(function: Callable[[Learner], Any], run: Branches) -> Start:
    """It runs once for each repeat, so that the intervals include any chance in it."""
    loop = run.engine.loop
    edits = [edited(loop, function, seed_for(run.seed, r, "change")) for r in run.repeats]
    touched = {key.carrier for edit in edits for key in loop.base.differences(edit.state)}
    redraws, saved = any(edit.reseeded for edit in edits), min(e.bytes_saved for e in edits)
    if not (touched or redraws):
        return Start(run.start, saved, note="" if saved else UNCHANGED)
    note = UNREAD if touched & {"average", "data"} else ""  # it stands only if no loss differs
    return Start(run.engine.stacked([edit.state for edit in edits]), saved, False, redraws, note)


def _slots(loop: LoopEngine, names: Collection[str]) -> list[Key]:
    optimizer_state = loop.base.only("optimizer")
    return [
        key
        for key, value in optimizer_state.items()
        if key.slot in names and isinstance(value, Tensor)
    ]


def _bytes(loop: LoopEngine, keys: Collection[Key]) -> int:
    return checkpoint_bytes({key: loop.base[key] for key in keys})


def _reset(run: Branches, warm: bool = False) -> Start:
    state, loop = run.engine.reset(run.start, "optimizer"), run.engine.loop
    note = "" if warm or state.differences(run.start) else UNCHANGED
    return Start(state, 0 if note else _bytes(loop, loop.base.only("optimizer")), warm, note=note)


def _mapped(run: Branches, keys: Sequence[Key], function: Callable[[Any], Any]) -> State:
    place = run.engine.loop.place
    changed = {key: place.copy(map_leaves(function, copied(run.start[key]))) for key in keys}
    return State({**run.start, **changed})


def _zeroed(names: Collection[str], run: Branches) -> Start:
    keys = _slots(run.engine.loop, names)
    return Start(_mapped(run, keys, torch.zeros_like), _bytes(run.engine.loop, keys))


def _is_wide(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.element_size() > 2


def _wide_slots(loop: LoopEngine) -> list[Key]:
    """Single numbers, such as a step count, take no space and stay as they are."""
    moments = _slots(loop, (*FIRST_MOMENTS, *SECOND_MOMENTS))
    return [
        key
        for key, value in loop.base.only("optimizer").items()
        if any(_is_wide(leaf) and (leaf.ndim or key in moments) for leaf in tensors(value))
    ]


def _rounded(dtype: torch.dtype, run: Branches) -> Start:
    keys, base = _wide_slots(run.engine.loop), run.engine.loop.base
    wide = filter(_is_wide, tensors([base[key] for key in keys]))
    state = _mapped(run, keys, lambda x: x.to(dtype).to(x.dtype) if _is_wide(x) else x)
    return Start(state, sum(leaf.numel() * (leaf.element_size() - 2) for leaf in wide))


def _plain(loop: LoopEngine, keys: Sequence[Key]) -> list[Key]:
    """Blocks and factors of a shard are not those of its whole tensor."""
    return [key for key in keys if type(loop.base[key]) is Tensor and not loop.base[key].is_sparse]


def _quantised_slots(loop: LoopEngine) -> list[Key]:
    moments = _plain(loop, _slots(loop, (*FIRST_MOMENTS, *SECOND_MOMENTS)))
    return [key for key in moments if _is_wide(loop.base[key]) and loop.base[key].numel() > 1]


def _factored_slots(loop: LoopEngine) -> list[Key]:
    moments = _plain(loop, _slots(loop, SECOND_MOMENTS))
    return [key for key in moments if sum(size > 1 for size in loop.base[key].shape) > 1]


def _compressed(
    slots: Callable[[LoopEngine], list[Key]],
    compress: Callable[[Tensor], Tensor],
    size: Callable[[Tensor], int],
    run: Branches,
) -> Start:
    loop = run.engine.loop
    keys = slots(loop)
    start = loop.base if run.engine is not loop else run.start
    changed = State({**start, **{key: loop.place.copy(compress(start[key])) for key in keys}})
    saved = sum(loop.base[key].nbytes - size(loop.base[key]) for key in keys)
    return Start(run.engine.stacked([changed] * len(run.repeats)), saved)


def _rebuilt(run: Branches) -> Start:
    """A new optimizer sees the first batches at a learning rate of 0."""
    fresh, count = _reset(run), REBUILD_BATCHES * run.engine.learner.accumulate
    parts = [window(drawn[DATA], 0, count) for drawn in run.drawn]
    still = [scaled(part, [0.0] * len(part), scheduled=False) for part in parts]
    (seen,) = run.engine.advance([fresh.state], still, Draw(run.seed, run.repeats, "rebuild"))
    return fresh._replace(state=run.start.take("optimizer", source=seen))


def _members(scheduler: Any) -> list[Any]:
    inner = getattr(scheduler, "_schedulers", ())
    return [scheduler, *(member for child in inner for member in _members(child))]


def _can_restart(loop: LoopEngine) -> bool:
    kinds = {
        type(member) for scheduler in loop.learner.schedulers for member in _members(scheduler)
    }
    known = all(kind.__module__ == lr_scheduler.__name__ for kind in kinds)
    return bool(kinds) and known and lr_scheduler.ReduceLROnPlateau not in kinds


def _restart_schedule(learner: Learner) -> None:
    for scheduler in learner.schedulers:
        for group in scheduler.optimizer.param_groups:
            group["lr"] = copied(group["initial_lr"])
        for member in _members(scheduler):
            member.last_epoch = -1
            if isinstance(member, lr_scheduler.CosineAnnealingWarmRestarts):
                member.T_cur, member.T_i = -1, member.T_0
    for scheduler in learner.schedulers:
        _first_step(scheduler)


def _first_step(scheduler: Any) -> None:
    """As its constructor ends."""
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        scheduler.last_epoch = 0
        _first_step(scheduler._schedulers[0])
    elif isinstance(scheduler, lr_scheduler.ChainedScheduler):
        for member in scheduler._schedulers:
            _first_step(member)
    else:
        scheduler._initial_step()


def _norms(learner: Learner) -> list[Any]:
    return [
        m
        for m in learner.model.modules()
        if getattr(m, "running_mean", None) is not None and hasattr(m, "reset_running_stats")
    ]


def _reset_buffers(learner: Learner) -> None:
    for norm in _norms(learner):
        norm.reset_running_stats()


def _reset_scaler(learner: Learner) -> None:
    assert learner.scaler is not None
    fresh = {"scale": 2.0**16, "_growth_tracker": 0}  # torch's defaults
    learner.scaler.load_state_dict({**learner.scaler.state_dict(), **fresh})


def _restart_average(learner: Learner) -> None:
    average: nn.Module = learner.average
    average.get_buffer("n_averaged").zero_()
    average.get_submodule("module").load_state_dict(learner.model.state_dict())


def _lose_position(learner: Learner) -> None:
    if learner.data_factory is None:
        for _ in range(2):  # the first goes on from the loaded position, and the second does not
            iter(learner.data)
        return
    new, live = (
        [adapter_for(source, "data", NAME), *helper_adapters(source_helpers(source, NAME))]
        for source in (learner.data_factory(), learner.data)
    )
    restore(live, capture(new))


def _slot_names(loop: LoopEngine) -> set[str]:
    return {key.slot for key in loop.base.only("optimizer") if key.name} - {"step", "mu_product"}


def _has_both_moments(loop: LoopEngine) -> bool:
    return bool(_slots(loop, FIRST_MOMENTS) and _slot_names(loop) - {*FIRST_MOMENTS})


def _has_only_moments(loop: LoopEngine) -> bool:
    """A moment under another name would stay, and the change would not be what it says."""
    return bool(names := _slot_names(loop)) and names <= {*FIRST_MOMENTS, *SECOND_MOMENTS}


def _has_state(loop: LoopEngine) -> bool:
    return bool(tensors(loop.base.only("optimizer")))


def _can_rebuild(loop: LoopEngine) -> bool:
    """Other libraries' optimizers may adapt to the learning rate, or divide by it."""
    return bool(_slots(loop, SECOND_MOMENTS)) and all(map(is_stock, loop.learner.optimizers))


def _live(function: Callable[[Learner], Any]) -> Callable[[Branches], Start]:
    return partial(by_function, function)


_WIDE = "optimizer state in more than 16 bits"
CHANGES = {
    "optimizer reset": Change(_reset),
    "optimizer reset + warm-up": Change(partial(_reset, warm=True), _has_state, "optimizer state"),
    "warm-up alone": Change(lambda run: Start(run.start, warm=True), _has_state, "optimizer state"),
    "first moment dropped": Change(
        partial(_zeroed, FIRST_MOMENTS), _has_both_moments, "an optimizer with two moments"
    ),
    "moments zeroed": Change(
        partial(_zeroed, (*FIRST_MOMENTS, *SECOND_MOMENTS)),
        _has_only_moments,
        "an optimizer that has taken a step, with moments under torch's names",
    ),
    "moments rebuilt": Change(_rebuilt, _can_rebuild, "one of torch's adaptive optimizers"),
    "optimizer in bf16": Change(partial(_rounded, torch.bfloat16), _wide_slots, _WIDE),
    "optimizer in fp16": Change(partial(_rounded, torch.float16), _wide_slots, _WIDE),
    "optimizer in 8 bits": Change(
        partial(
            _compressed,
            _quantised_slots,
            compression.in_eight_bits,
            compression.bytes_in_eight_bits,
        ),
        _quantised_slots,
        "unsharded moments in more than 16 bits",
    ),
    "second moment factored": Change(
        partial(_compressed, _factored_slots, compression.factored, compression.bytes_factored),
        _factored_slots,
        "an unsharded second moment of a matrix",
    ),
    "schedule restarted": Change(
        _live(_restart_schedule), _can_restart, "schedulers from torch.optim.lr_scheduler"
    ),
    "buffers reset": Change(
        _live(_reset_buffers), lambda loop: _norms(loop.learner), "BatchNorm statistics"
    ),
    "gradients dropped": Change(
        _live(lambda learner: learner.model.zero_grad()),
        lambda loop: loop.learner.accumulation.pending,
        "gradients in mid-accumulation",
    ),
    "scaler reset": Change(
        _live(_reset_scaler),
        lambda loop: loop.learner.scaler and loop.learner.scaler.is_enabled(),
        "a GradScaler",
    ),
    "average restarted": Change(
        _live(_restart_average),
        lambda loop: isinstance(loop.learner.average, swa_utils.AveragedModel),
        "an AveragedModel",
    ),
    "rng lost": Change(
        lambda run: Start(run.start, redraws=True),
        LoopEngine.draws_random_numbers,
        "a step that draws random numbers",
    ),
    "data position lost": Change(
        _live(_lose_position),
        lambda loop: loop.learner.data_factory or isinstance(loop.learner.data, DataLoader),
        "a Learner with data= and, unless that is a loader, data_factory=",
    ),
}

# `tm.impact` tries these only if it is asked to.
COMPRESSIONS: tuple[str, ...] = ("optimizer in 8 bits", "second moment factored")


def left_out(learner: Learner, chosen: Collection[str]) -> list[str]:
    """The parts that no built-in change knows how to drop."""
    parts = {
        "schedule restarted": ("the scheduler", learner.schedulers or None),
        "average restarted": ("the average", learner.average),
        "data position lost": ("the data's position (it needs data_factory=)", learner.data),
    }
    named = [name for c, (name, part) in parts.items() if part is not None and c not in chosen]
    return named + [repr(n) for n, part in learner.extras.items() if part is not learner.data]
