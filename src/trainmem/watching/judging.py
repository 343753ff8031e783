"""Settle what differs between a save and its resume, with no rerun. This imports no torch.

`state/fingerprint.py` finds the mismatches, as it does for the audit. Where the audit then repairs
and reruns, this has the script's source, the schedulers run ahead, and the first repeated update.

Only findings against a resume are made here. One that has none is a yes; see `verdicts.py`.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from trainmem.observe.places import Reach
from trainmem.state.carriers import WIRING, Key
from trainmem.state.decision import Evidence
from trainmem.state.fingerprint import Entry, Mismatch
from trainmem.watching.moments import FROM_THE_LOADER, Moment
from trainmem.watching.overlap import Agreement

Place = tuple[str, str]  # a carrier and a path
WITHOUT_ITS_NEXT_UPDATE = "since the update after that save cannot be compared"
_LOADER = "the DataLoader's place in its epoch"
_FIRST_BATCH = ("data", "the first batch")
_BESIDE_THE_BATCH = ("other", "something unseen that the first loss depends on")
_NOT_TORCHS = ("random", "numpy.random")  # no DataLoader draws from these by itself
_AHEAD = 2  # batches that a loop may have drawn beyond those that it has trained on


@dataclass
class Resume:
    """All that is known after the first update that follows a load."""

    earlier: Moment
    now: Moment
    # True if `earlier` is of that same update, in the job's earlier life. False if it is of the
    # save itself, as when the job ended there. Then all that this update moves differs anyway.
    is_same_update: bool
    mismatches: list[Mismatch]
    step: int = 1  # after which the save was made
    judges_the_data: bool = True
    passes: int = 1  # backward, in that update
    loss: Agreement | None = None  # with that of the same update before the resume
    is_loss_close: bool = False  # to that one, even by the rounding of float32
    has_same_rate: bool | None = None
    came_back: Collection[Key] = ()  # seen to get the saved value, or to go on from it
    loaded_otherwise: Collection[Key] = ()  # seen to get, or to go on from, another value
    same_schedules: Collection[str] = ()  # schedulers that give the same rates all the same
    # Where the rest of the script would act on a value. One that it never reads is left out.
    reaches: Mapping[tuple[str, str], Reach] = field(default_factory=dict)


@dataclass(frozen=True)
class Doubt:
    """A value that differs and that training reads. It may rightly differ, as a first step does.

    It makes the verdict unknown. If a repeated update then goes otherwise, it is named as lost.
    """

    carrier: str
    path: str


def findings_of(resume: Resume) -> tuple[list[Evidence[Place]], list[Doubt]]:
    """What has been shown, and the suspects for anything that goes otherwise later."""
    settled = [finding for mismatch in resume.mismatches for finding in _settle(resume, mismatch)]
    evidence = [finding for finding in settled if isinstance(finding, Evidence)]
    doubts = [finding for finding in settled if isinstance(finding, Doubt)]
    if resume.judges_the_data:
        evidence += _of_the_data(resume, evidence, doubts)
    is_explained = any(check.restored == "no" for check in evidence)
    if resume.loss == "differs" and not is_explained:
        unseen = _BESIDE_THE_BATCH if _batch_agreement(resume) == {True} else _FIRST_BATCH
        evidence.append(lost(*(places_of(doubts) or [unseen])))
    return evidence, doubts


def places_of(doubts: Collection[Doubt]) -> list[Place]:
    return [(doubt.carrier, doubt.path) for doubt in doubts]


def lost(*places: Place) -> Evidence[Place]:
    return Evidence("no", culprits=places)


def not_compared(what: str) -> Evidence[Place]:
    return Evidence("unknown", what)


Findings = Iterator[Evidence[Place] | Doubt]


def _settle(resume: Resume, mismatch: Mismatch) -> Findings:
    if mismatch.standing == "harmless":
        return
    if mismatch.is_absent:
        is_owed = mismatch.role in ("state", "generator")
        if is_owed and mismatch.carrier not in (WIRING, "other"):
            yield not_compared(f"{mismatch.owner}, which the resume does not have")
    elif mismatch.carrier == WIRING:
        yield from _wiring(resume, mismatch)
    elif mismatch.changed or mismatch.missing:  # a load may add a slot or a field
        yield from _SETTLERS.get(_subject(mismatch), _resting_state)(resume, mismatch)


def _subject(mismatch: Mismatch) -> str:
    if mismatch.role in ("plain", "position"):
        return "attribute" if mismatch.carrier == "optimizer" else "variable"
    if mismatch.carrier == "other":
        return "mode" if mismatch.keys[0].slot == "training" else "count of an average"
    return mismatch.carrier


def _path(mismatch: Mismatch, keys: list[Key] | None = None) -> str:
    keys = keys or mismatch.keys
    return keys[0].path if len(keys) == 1 else mismatch.owner


def _reach(resume: Resume, mismatch: Mismatch) -> Reach | None:
    return resume.reaches.get((mismatch.carrier, mismatch.owner))


def _is_fresh(resume: Resume, key: Key) -> bool:
    """Is it what it was after the job's very first update, as if nothing had been loaded?"""
    now = resume.now.entries.get(key)
    return now is not None and now.checksum == resume.earlier.fresh.get(key.path)


def _growth(resume: Resume, key: Key) -> int | None:
    """Of a whole number, from the saved one to the present one."""
    pair: list[Entry | None] = [resume.earlier.entries.get(key), resume.now.entries.get(key)]
    saved, now = (entry.whole_number if entry else None for entry in pair)
    return None if saved is None or now is None else now - saved


def _wiring(resume: Resume, mismatch: Mismatch) -> Findings:
    keys = mismatch.keys
    if not resume.is_same_update:  # a script may freeze weights for each of its passes
        keys = [key for key in keys if not key.path.endswith("requires_grad")]
    if keys:
        yield lost((WIRING, _path(mismatch, keys)))


def _resting_state(resume: Resume, mismatch: Mismatch) -> Findings:
    carrier = mismatch.carrier
    if resume.earlier.swaps_weights and not resume.is_same_update and carrier != "scaler":
        yield not_compared(
            f"{mismatch.owner}, which is saved in eval mode, {WITHOUT_ITS_NEXT_UPDATE}"
        )
    elif carrier == "weights" and not mismatch.changed:
        yield not_compared(f"{_path(mismatch)}, which the resume does not have")
    elif mismatch.standing == "lost" or (_reach(resume, mismatch) and carrier == "weights"):
        yield lost((carrier, _path(mismatch)))
    elif _reach(resume, mismatch):
        yield Doubt(carrier, mismatch.owner)  # a fixed copy of the weights, such as a teacher


def _attribute(resume: Resume, mismatch: Mismatch) -> Findings:
    """Of an optimizer itself. One that its first step sets again, such as a flag, came back."""
    keys = [key for key in (*mismatch.changed, *mismatch.missing) if key not in resume.came_back]
    if keys and _reach(resume, mismatch):
        yield lost(("optimizer", _path(mismatch, keys)))


def _schedule(resume: Resume, mismatch: Mismatch) -> Findings:
    """A scheduler may set a field only later, so one that the resume lacks is no loss."""
    keys = mismatch.changed
    if not keys or mismatch.owner in resume.same_schedules:
        return
    scheduler_keys = [key for key in resume.now.entries if _is_a_schedulers(key)]
    is_an_optimizers = not _is_a_schedulers(keys[0])
    if is_an_optimizers and _is_set_anew(resume, keys, has_scheduler=bool(scheduler_keys)):
        return
    # A loop that steps its scheduler before its pass has done so since the save.
    counters = scheduler_keys if is_an_optimizers else keys
    if not resume.is_same_update and any(_growth(resume, key) == 1 for key in counters):
        yield not_compared(f"{mismatch.owner}, which is one step on, {WITHOUT_ITS_NEXT_UPDATE}")
    else:
        yield lost(("schedule", _path(mismatch, keys)))


def _is_a_schedulers(key: Key) -> bool:
    """And not a field of an optimizer's group, such as its rate."""
    return key.carrier == "schedule" and not key.name.startswith("param_groups[")


def _is_set_anew(resume: Resume, keys: list[Key], *, has_scheduler: bool) -> bool:
    """Of fields in an optimizer's groups: does the script set them before the step?"""
    are_rates = all(key.slot in ("lr", "initial_lr") for key in keys)
    if has_scheduler:
        return are_rates and bool(resume.has_same_rate and resume.same_schedules)
    if resume.is_same_update:
        return are_rates and bool(resume.has_same_rate)
    # The save still has the last update's.
    return are_rates or all(resume.earlier.entries[key].moved for key in keys)


def _buffers(resume: Resume, mismatch: Mismatch) -> Findings:
    """The first forward pass has moved them since the load, and with its own rounding."""
    keys = [*mismatch.changed, *mismatch.missing]
    growths = [growth for key in keys if (growth := _growth(resume, key)) is not None]
    has_miscounted = any(resume.is_same_update or growth < 0 for growth in growths)
    unseen = [key for key in keys if key not in resume.came_back]
    if not unseen and _has_other_modes(resume):
        return  # they differ only because of that
    if has_miscounted or any(key in resume.loaded_otherwise for key in keys):
        yield lost(("buffers", _path(mismatch)))
    elif not unseen:
        return
    elif not mismatch.moved:
        if _reach(resume, mismatch):
            yield Doubt("buffers", _path(mismatch, unseen))
    elif resume.is_same_update and resume.loss == "differs":
        yield lost(("buffers", _path(mismatch, unseen)))
    else:
        yield Doubt("buffers", _path(mismatch, unseen))


def _mode(resume: Resume, mismatch: Mismatch) -> Findings:
    """A mode acts in the very next pass, or not at all. A save is often made in eval mode."""
    keys = mismatch.changed
    if not resume.is_same_update:
        keys = [key for key in keys if not _is_fresh(resume, key)]
    if keys and resume.loss != "same":
        yield Doubt("other", f"{mismatch.owner}.training")


def _count_of_an_average(resume: Resume, mismatch: Mismatch) -> Findings:
    growth = _growth(resume, mismatch.keys[0])
    if mismatch.moved and (resume.is_same_update or growth is None or growth < 0):
        yield lost(("average", mismatch.owner))


def _generator(resume: Resume, mismatch: Mismatch) -> Findings:
    (key,) = mismatch.keys
    place = ("rng", mismatch.owner)
    if not mismatch.moved:  # it may still seed a loader's workers, or be drawn from later
        may_have_shuffled = mismatch.owner not in _NOT_TORCHS and _has_other_batch(resume)
        if key not in resume.came_back and (_reach(resume, mismatch) or may_have_shuffled):
            yield Doubt(*place)
    elif not resume.is_same_update:
        if key in resume.came_back:
            return
        if _is_fresh(resume, key) or key in resume.loaded_otherwise:
            yield lost(place)
        else:
            yield not_compared(f"{mismatch.owner}, {WITHOUT_ITS_NEXT_UPDATE}")
    elif key in resume.came_back and _has_drawn_for_other_things(resume):
        return
    elif resume.loss != "same" or _reach(resume, mismatch):
        yield lost(place)


def _has_drawn_for_other_things(resume: Resume) -> bool:
    """Then a generator that came back differs all the same."""
    is_elsewhere = bool(_moved_positions(resume)) or _loader_is_elsewhere(resume)
    return _has_other_modes(resume) or (is_elsewhere and _has_other_batch(resume))


def _has_other_modes(resume: Resume) -> bool:
    modes = (mismatch for mismatch in resume.mismatches if _subject(mismatch) == "mode")
    return resume.is_same_update and resume.loss != "same" and any(mode.changed for mode in modes)


def _variable(resume: Resume, mismatch: Mismatch) -> Findings:
    """By the audit's rules: it matters if the rest of the script reads it."""
    key = mismatch.keys[0]
    reach = _reach(resume, mismatch)
    growth = _growth(resume, key)
    if mismatch.moved and not resume.is_same_update:  # it may have moved again in this update
        if growth is not None and 0 < growth <= _most_in_one_update(resume, key):
            return
        if mismatch.role == "position" and _has_restarted(resume):
            yield lost(("data", mismatch.owner))
        elif reach or (mismatch.role == "position" and resume.loss != "same"):
            yield Doubt(_carrier_of(mismatch), mismatch.owner)
    elif reach is None or (reach.sink == "length" and not mismatch.moved):
        return  # people do resume a job to train it for longer
    elif reach.sink == "schedule":
        if not resume.same_schedules:
            yield lost(("schedule", mismatch.owner))
    elif reach.sink == "save" and growth is None and mismatch.moved:
        yield lost((mismatch.carrier, mismatch.owner))  # a score decides which weights are kept
    else:
        yield Doubt(_carrier_of(mismatch), mismatch.owner)


def _most_in_one_update(resume: Resume, key: Key) -> float:
    """By which a counter of updates, passes or tokens may have grown."""
    so_far = abs(resume.earlier.entries[key].whole_number or 0)
    return resume.passes + _AHEAD + 2 * so_far / max(1, resume.step)


def _carrier_of(mismatch: Mismatch) -> str:
    return "data" if mismatch.role == "position" else mismatch.carrier


def _moved_positions(resume: Resume) -> list[Mismatch]:
    return [m for m in resume.mismatches if m.role == "position" and m.moved and m.changed]


def _has_restarted(resume: Resume) -> bool:
    """At the end of an epoch some go back to their start, but then another goes on."""
    positions = _moved_positions(resume)
    return bool(positions) and all(_is_fresh(resume, position.keys[0]) for position in positions)


_SETTLERS = {
    "attribute": _attribute,
    "variable": _variable,
    "mode": _mode,
    "count of an average": _count_of_an_average,
    "schedule": _schedule,
    "buffers": _buffers,
    "rng": _generator,
}


def _batch_agreement(resume: Resume) -> set[bool]:
    """Whether each part of the batch that both updates show is the same."""
    saved, now = resume.earlier.batch, resume.now.batch
    return {saved[name] == now[name] for name in saved.keys() & now.keys()}


def _has_other_batch(resume: Resume) -> bool:
    """A variable may also hold something that the pass has computed, with its own rounding."""
    if resume.loss == "same" or _batch_agreement(resume) != {False}:
        return False
    return FROM_THE_LOADER in resume.now.batch or resume.loss != "rounding"


def _of_the_data(
    resume: Resume, evidence: list[Evidence[Place]], doubts: list[Doubt]
) -> list[Evidence[Place]]:
    if resume.loss == "same" or _batch_agreement(resume) == {True}:
        return []
    lost_carriers = {carrier for check in evidence for carrier, _ in check.culprits}
    positions = [("data", position.owner) for position in _moved_positions(resume)[:3]]
    if not resume.is_same_update:
        return _of_the_loader(resume)
    if _has_other_batch(resume):
        if positions or _loader_is_elsewhere(resume):
            return [lost(*(positions or [("data", _LOADER)]))]
        if "rng" in lost_carriers:
            return []
        return [lost(*(place for place in places_of(doubts) if place[0] == "rng"), _FIRST_BATCH)]
    if positions and resume.loss == "differs":
        return [lost(*positions)]
    if resume.loss == "differs" or lost_carriers:
        return []
    if resume.is_loss_close:
        return []  # another batch would have moved it further
    return [not_compared("the next batch, which no DataLoader or variable shows for certain")]


def _loader_is_elsewhere(resume: Resume) -> bool:
    """In its epoch, than it was at the same update before."""
    earlier, now = resume.earlier.loader, resume.now.loader
    if not (earlier and now):
        return False
    if earlier.left is not None and now.left is not None:
        return earlier.left != now.left
    return earlier.yielded != now.yielded


def _has_other_length(resume: Resume) -> bool | None:
    """A loader that skips what is done has fewer batches, and counts them from 1 again."""
    saved, now = resume.earlier.loader, resume.now.loader
    if not (saved and now) or saved.left is None or now.left is None:
        return None
    return saved.yielded + saved.left != now.yielded + now.left


def _of_the_loader(resume: Resume) -> list[Evidence[Place]]:
    """The earlier life never drew this batch, so only the loader's place can speak for it."""
    saved, now = resume.earlier.loader, resume.now.loader
    if saved is None or saved.left == 0:
        return []  # variables and generators choose the next batch, and those have been judged
    if now is not None:
        most = resume.passes + _AHEAD
        has_gone_on = 0 < now.yielded - saved.yielded <= most
        if has_gone_on and now.has_fixed_order:
            return []
        is_mid_epoch = saved.left is not None and saved.left > _AHEAD
        is_at_its_start = now.restarts and now.yielded <= most and not has_gone_on
        if is_mid_epoch and is_at_its_start and not _has_other_length(resume):
            return [lost(("data", _LOADER))]
    return [not_compared(f"{_LOADER}, {WITHOUT_ITS_NEXT_UPDATE}")]
