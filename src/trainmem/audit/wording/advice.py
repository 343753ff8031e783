"""Where a value was lost, in words, and the fix that fits."""

from dataclasses import dataclass

from trainmem.audit.outcome import Culprit, When
from trainmem.audit.wording.cures import cure_for, fresh_workers
from trainmem.audit.wording.excerpts import excerpts
from trainmem.keeping.choice import can_keep
from trainmem.launch.events import Loader
from trainmem.launch.suspect import (
    BATCH_IN_HAND,
    BATCH_ORDER,
    PREPARED_DIFFERENTLY,
    BrokenLink,
    Cause,
    Change,
    Lost,
    Place,
    Suspect,
)
from trainmem.observe.places import Location, Reach, Sink
from trainmem.report.text import sentences


@dataclass(frozen=True)
class Circumstances:
    when: When = "resume"
    saved_at: Location | None = None  # the line that writes the checkpoint
    read_at: Location | None = None  # and the one that reads it
    in_background: bool = False
    world_size: int = 1
    loader: Loader | None = None  # that feeds training


_EXPLANATIONS: dict[Cause, str] = {
    "absent": "It is not in the checkpoint, which is written{save} and read{read}.",
    "cast by the save": "The save{save} stored it as {saved}, so the load{load} brings it back "
    "rounded.",
    "another value": "The save{save} stored another value in its place{value}, which the "
    "load{load} brings back.",
    "the average": "The resume starts from the moving average of the weights. The weights that "
    "training went on with are not in the checkpoint, which is written{save}.",
    "rearranged": "It is in the checkpoint in another layout, saved{save}, and the load{load} does "
    "not put its elements back in their order.",
    "cast by the load": "It is in the checkpoint, saved{save}, but was cast to {saved} by the "
    "load{load} or after it.",
    "changed after the load": "It is in the checkpoint, saved{save}. The load{load} reaches this "
    "object, and yet training goes on with another value.",
    "overwritten": "It is saved{save}, and is right after the load{load}. Then {changed_at} "
    "changes it, before training goes on.",
    "never loaded": "It is in the checkpoint, saved{save} and read{read}, but no load reaches the "
    "object that trains.",
    "not set": "It is in the checkpoint, saved{save} and read{read}, but the resume goes on with "
    "another value.",
}
_OUTLOOKS: dict[Sink, str] = {
    "save": "It decides which weights or files are kept{at}.",
    "training": "It reaches training{at}.",
    "branch": "It decides on a branch that changes training{at}.",
    "length": "It decides how long the loop goes on{at}.",
    "schedule": "A scheduler works out its rates from it.",
    "unknown": "It is passed to code whose effect is not known{at}.",
}
_HOW_TO_SAVE = {
    "weights": "Save these tensors in their own dtype, and copy them back on resume.",
    "buffers": "Save model.state_dict(), not its parameters alone, and make the buffer persistent.",
    "gradients": "Save only right after an update, never in the middle of accumulation; or save "
    "each parameter's .grad too.",
    "optimizer": "Save the whole of optimizer.state_dict(), and load it. State that a wrapper "
    "keeps outside it needs saving too.",
    "schedule": "Save scheduler.state_dict() and any counter that sets a hyperparameter, after "
    "scheduler.step(). Build the scheduler before loading.",
    "scaler": "Save scaler.state_dict() after scaler.update(), and load it.",
    "average": "Save and load the average's weights together with its count of updates.",
    "rng": "Save this generator's state, and restore it just before the loop.",
    "data": "Save the position in the data and whatever fixes its order, and set both on resume.",
    "other": "Save this value with the checkpoint, and set it on resume.",
}
_AFTER_A_LOAD = {
    "weights": "Load with strict=True, so that a missing or renamed key (_orig_mod., module.) is "
    "an error, and do not initialise the model again after the load.",
    "optimizer": "Check what is passed to that load: torch.distributed.checkpoint fills only the "
    "keys that it is given, and a fresh optimizer has none. Then check what changes it afterwards.",
    "schedule": "Build the scheduler before the loads, since building one sets the learning rate, "
    "and do not step it between the load and the first update.",
    "rng": "Restore it after all that the resume draws on its way back, as when it builds a "
    "module, calls iter(loader) or evaluates.",
}
_AFTER_A_DRAW: dict[Place, str] = {
    "before the loop": "The resume draws from it or seeds it at {line}. Restore it after that.",
    "head of the loop": "The resume draws from it at {line}, as that loop starts anew. Make the "
    "loop's iterator and do any skipping first, and restore the generator after that.",
    "in the loop": "The resume draws from it at {line}, which it runs again. Skip that work while "
    "the step is still the one that was loaded.",
}
_AFTER_AN_OVERWRITE: dict[Place, str] = {
    "before the loop": "The resume changes it at {line}. Restore it after that line.",
    "head of the loop": "The resume sets it anew at {line}. Start that loop from the loaded value.",
    "in the loop": "The resume changes it at {line}, which it runs again. Skip that work while "
    "the step is still the one that was loaded.",
}
_WIRING: dict[BrokenLink, str] = {
    "another object": "Load into the existing object, or build everything that holds it after it "
    "is replaced.",
    "groups": "After loading the inner optimizer, set the wrapper's param_groups to the inner "
    "one's again: load_state_dict replaces that list.",
    "tensors": "Load into the existing parameters (no assign=True), or build the optimizer "
    "after loading.",
    "order": "Give the optimizer its parameters in the same order in every run, and not from a "
    "set: load_state_dict matches its state to them by position.",
    "shared state": "Give each optimizer its own copy of the loaded dict, with copy.deepcopy: "
    "load_state_dict keeps the tensors that it is given.",
    "requires_grad": "Training had frozen these parameters by the save, and the resume trains "
    "them. Freeze them on resume: requires_grad is in no state_dict.",
    "tie": "Load without assign=True, or tie the parameters again before the optimizer is built.",
}


def culprit_of(
    suspect: Suspect,
    around: Circumstances,
    carrier: str | None = None,
    *,
    confirmed: bool = False,
    latent: bool = False,
) -> Culprit:
    """`carrier` is for a plain value, which has none of its own."""
    carrier = carrier or suspect.carrier or "other"
    lost = suspect.lost
    saved_at = around.saved_at
    loaded_at = (lost.loaded_at if lost else None) or around.read_at
    return Culprit(
        carrier,
        suspect.path,
        confirmed,
        suspect.what,
        suspect.example,
        suspect.reference,
        suspect.resumed,
        around.when,
        fix=sentences(_fix(suspect, carrier, around), _or_accept(suspect) if latent else ""),
        stage=lost.stage if lost else None,
        explanation=_explanation(lost, around) if lost else "",
        saved_at=saved_at.line if saved_at else None,
        loaded_at=loaded_at.line if loaded_at else None,
        saved_in=saved_at.inside if saved_at else None,
        loaded_in=loaded_at.inside if loaded_at else None,
        ranks=suspect.ranks,
        latent=latent,
        shuffles=suspect.shuffles,
        keep=_word_for_keep(suspect, carrier),
        outlook=_outlook(suspect.reach) if latent else "",
        excerpts=excerpts(saved_at, loaded_at),
    )


def _word_for_keep(suspect: Suspect, carrier: str) -> str:
    if suspect.name in (BATCH_IN_HAND, BATCH_ORDER):
        return "data"
    if not can_keep(carrier):
        return ""
    if suspect.is_variable or carrier in ("data", "other"):
        return suspect.path if suspect.users else ""
    return carrier


def _outlook(reach: Reach | None) -> str:
    if reach is None:
        return ""
    if reach.sink == "unknown" and not reach.at:
        return "The script's source could not be followed, to see whether training reads it."
    return _OUTLOOKS[reach.sink].format(at=f" at {reach.at}" if reach.at else "")


def _or_accept(suspect: Suspect) -> str:
    """Only the user can tell that unfamiliar code leaves training alone."""
    if not (suspect.reach and suspect.reach.sink == "unknown" and suspect.reach.at):
        return ""
    return f"If that line does not affect training, pass --allow {suspect.parent or suspect.path}."


def _at(location: Location | None) -> str:
    return f" at {location.line}" if location else ""


def _explanation(lost: Lost, around: Circumstances) -> str:
    return _EXPLANATIONS[lost.cause].format(
        save=_at(around.saved_at),
        read=_at(around.read_at),
        load=_at(lost.loaded_at or around.read_at),
        saved=lost.saved,
        changed_at=lost.change.line if lost.change else "",
        value=f" ({lost.saved})" if lost.saved else "",
    )


def _fix(suspect: Suspect, carrier: str, around: Circumstances) -> str:
    if around.when == "save":
        return "Save from a copy, and draw any random name from a generator of its own."
    if suspect.link == "requires_grad" and suspect.reference == "True":
        return (
            "Training had unfrozen these parameters by the save, and the resume leaves them "
            "frozen. Unfreeze them on resume: requires_grad is in no state_dict."
        )
    if suspect.link:
        return _WIRING[suspect.link]
    library = around.saved_at.library if around.saved_at else None
    if cure := cure_for(library, suspect, carrier, around.loader):
        return cure
    is_batch = suspect.name in (BATCH_IN_HAND, BATCH_ORDER)
    if is_batch and (fix := _for_batches(suspect, around.loader)):
        return fix
    if suspect.constant and (suspect.lost is None or suspect.lost.cause == "absent"):
        return (
            "It never changes in training, but the resume builds it differently: from the updates "
            "that are left, say, or from a set, or without a seed. Build it alike, or save it."
        )
    if suspect.lost and suspect.lost.drawn_after_save:
        return (
            f"Training draws from it at {suspect.lost.drawn_after_save}, after the save, and the "
            "resume does not. Move the save after that line. " + _how_to_save(suspect, carrier)
        )
    if suspect.lost is None or suspect.lost.cause == "absent":
        return _how_to_save(suspect, carrier)
    if suspect.lost.stage == "saved wrong":
        return _saved_wrong(suspect.lost, carrier, around)
    return _not_loaded(suspect, suspect.lost, carrier, around)


def _for_batches(suspect: Suspect, loader: Loader | None) -> str:
    """Empty if the usual advice on a lost value fits."""
    if suspect.name == BATCH_IN_HAND:
        if suspect.lost and suspect.lost.cause != "absent":
            return ""
        return (
            f"The script has drawn its next batch by the save. Save {suspect.path} too, and on "
            "resume put that in place of the first batch, just before the loop."
        )
    if suspect.what == PREPARED_DIFFERENTLY:
        labels = f"the same `{suspect.same_rows}`" if suspect.same_rows else "the same labels"
        equal = f"The position is right, since both runs have {labels}."
        if loader and loader.has_workers:
            return (
                f"{equal} The workers' generators are in no checkpoint. Have the data set seed its "
                "draws from the row's index and the epoch."
            )
        return (
            f"{equal} Prepare the rows alike in every process: without hash() of a string, "
            "the order of a set or of os.listdir, or a generator that has no seed."
        )
    if loader is None:
        return _HOW_TO_SAVE["data"]
    if loader.in_mid_epoch:
        return (
            "A DataLoader starts its epoch again. Use torchdata's StatefulDataLoader in its place, "
            "and save and load its state_dict."
        )
    by_epoch = (
        "Let each epoch's order follow from its number: call the sampler's set_epoch(epoch), or "
        "seed its generator with the epoch, and go on from the saved epoch."
    )
    return sentences(by_epoch, *fresh_workers(loader))


def _how_to_save(suspect: Suspect, carrier: str) -> str:
    if suspect.is_variable and carrier not in ("weights", "buffers", "average"):
        return _HOW_TO_SAVE["other"]
    change = suspect.lost.change if suspect.lost else None
    if change and change.place != "before the loop":
        return f"{_HOW_TO_SAVE[carrier]} {_after(change, carrier)}"
    return _HOW_TO_SAVE[carrier]


def _after(change: Change, carrier: str) -> str:
    fixes = _AFTER_A_DRAW if carrier == "rng" else _AFTER_AN_OVERWRITE
    return fixes[change.place].format(line=change.line)


def _saved_wrong(lost: Lost, carrier: str, around: Circumstances) -> str:
    if lost.cause == "cast by the save":
        return "Save it in its own dtype."
    if lost.cause == "the average":
        return "Save the trained model beside its average, and resume from the trained one."
    if around.in_background:
        return (
            "The writer was handed live tensors, which the next update changed. Copy them first, "
            "or wait for the save before that update."
        )
    if around.world_size > 1:
        return (
            "Let each rank save its own value, under a key or in a file of its own: a key that "
            "several ranks write keeps only one of their values."
        )
    if carrier == "schedule":
        return "Save after scheduler.step(), and after any counter that it depends on is raised."
    return (
        "Save the value that training goes on with: after the whole update, and not while an "
        "average or an evaluation mode is swapped in. Or undo that swap after the load."
    )


def _not_loaded(suspect: Suspect, lost: Lost, carrier: str, around: Circumstances) -> str:
    if lost.change:
        return _after(lost.change, carrier)
    if lost.cause == "rearranged":
        return "Undo the save's permutation on load for this too, just as for the weights."
    if lost.cause == "cast by the load":
        return (
            "Keep its dtype. Optimizer.load_state_dict casts state to the parameter's dtype, so "
            "load before casting the model, or copy the saved tensors into optimizer.state "
            "afterwards."
        )
    if len(suspect.ranks) < around.world_size:
        return "Make every rank load its own value: the checkpoint has the right one for each."
    if lost.cause == "changed after the load":
        return _AFTER_A_LOAD.get(
            carrier, "Check what that load is given, and what changes it later."
        )
    if lost.cause == "never loaded":
        return "Call its load_state_dict on resume, and do not build it anew after that."
    return "Set it from the checkpoint on resume, after any code that initialises it."
