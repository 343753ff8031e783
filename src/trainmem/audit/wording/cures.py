"""The setting, or the few lines, that mend what a framework loses by default.

The tests run the code below as it is printed. A line that starts with spaces is shown as code.
"""

from textwrap import indent

from trainmem.launch.events import Loader
from trainmem.launch.suspect import BATCH_IN_HAND, PREPARED_DIFFERENTLY, Suspect
from trainmem.state.carriers import TABLE

_LIGHTNING = ("lightning", "lightning_fabric", "pytorch_lightning")
# Not `seed_everything`: a DistributedSampler that is built later would take its seed from that,
# and then each rank would shuffle in another way. Which hooks a resume calls depends on the save.
_RESEED = """\
def seed_at(trainer):
    return hash((SEED, trainer.fit_loop.total_batch_idx, trainer.global_rank)) % 2**32
class Reseed(Callback):
    def on_train_start(self, trainer, *_):
        for seed in (random.seed, numpy.random.seed, torch.manual_seed):
            seed(seed_at(trainer))
    on_train_epoch_start = on_train_batch_end = on_validation_end = on_train_start"""
# A resume starts the workers before any hook has run, and before it sets the sampler's epoch.
_SEEDED_LOADER = """\
def seeded_loader(trainer, *args, **options):
    class Seeded(DataLoader):
        def __iter__(self):
            self.generator.manual_seed(seed_at(trainer))
            if self.num_workers and hasattr(self.sampler, "set_epoch"):
                self.sampler.set_epoch(trainer.global_step)
            return super().__iter__()
    return Seeded(*args, generator=torch.Generator(), **options)"""
# Accelerate prepares each batch one update ahead, so no state at the save can repeat that.
_SEEDED_BATCHES = """\
def seeded(loader, epoch):
    loader.set_epoch(epoch)
    accelerate.utils.set_seed(hash((SEED, epoch)) % 2**31, device_specific=True)
    for index, batch in enumerate(loader):
        yield batch
        accelerate.utils.set_seed(hash((SEED, epoch, index)) % 2**31, device_specific=True)"""


def cure_for(library: str | None, suspect: Suspect, carrier: str, loader: Loader | None) -> str:
    """`library` is the one that writes the checkpoint. Empty if the usual advice fits."""
    lost = suspect.lost
    is_absent = lost is not None and lost.cause == "absent"
    if suspect.in_callback and library == "transformers":
        return (
            "Pass restore_callback_states_from_checkpoint=True to TrainingArguments. A callback "
            "of your own must also subclass ExportableState."
        )
    if suspect.is_variable and suspect.name != BATCH_IN_HAND:
        return ""
    if library == "accelerate" and TABLE[carrier].is_saved and is_absent:
        return (
            "Pass it to accelerator.register_for_checkpointing before save_state and load_state. "
            "It needs state_dict and load_state_dict for that."
        )
    is_unsaved = is_absent or lost is None
    is_data = carrier == "data" and is_unsaved
    is_in_workers = bool(loader and loader.has_workers and loader.in_mid_epoch)
    if library in _LIGHTNING and is_in_workers and suspect.what == PREPARED_DIFFERENTLY:
        return ""  # no callback reaches them
    if library in _LIGHTNING and (is_data or (carrier == "rng" and is_unsaved)):
        return _for_lightning(loader)
    if library == "transformers" and is_data:
        return (
            "Leave ignore_data_skip off, so that Trainer skips the batches that it has trained on."
        )
    by_the_loader = bool(lost and lost.change and lost.change.place == "head of the loop")
    if library == "accelerate" and loader and (is_data or (carrier == "rng" and by_the_loader)):
        return _for_accelerate(loader)
    return ""


def _for_lightning(loader: Loader | None) -> str:
    parts = [
        "Lightning saves no random generator. Add Reseed() to the callbacks, with any SEED:",
        _code(_RESEED),
    ]
    if loader and loader.in_mid_epoch:
        parts.append(
            "Nor does it save a DataLoader's position. Use torchdata's StatefulDataLoader in its "
            "place, with that loader's own sampler."
        )
        if loader.has_workers:
            parts.append("Random augmentation in workers repeats only from an epoch's start.")
    elif loader:
        parts.append("Make each loader with this, in place of DataLoader:")
        parts += [_code(_SEEDED_LOADER), *fresh_workers(loader)]
    return "\n".join(parts)


def _for_accelerate(loader: Loader) -> str:
    order = (
        "save_state keeps neither a loader's order nor its position. Pass dataloader_config="
        "DataLoaderConfiguration(use_seedable_sampler=True, data_seed=0) to Accelerator."
    )
    if not (loader.draws or loader.has_workers):
        return (
            f"{order} Give the loader generator=torch.Generator(), and call "
            "loader.set_epoch(epoch) in each epoch. Go through the resumed epoch with "
            "accelerator.skip_first_batches(loader, batches_done), in place of any other skipping."
        )
    loop = (
        "Loop over seeded(loader, epoch), with any SEED, and `continue` past the batches that are "
        "done. skip_first_batches would not repeat a random augmentation."
    )
    return "\n".join([f"{order} {loop}", _code(_SEEDED_BATCHES), *fresh_workers(loader)])


def fresh_workers(loader: Loader) -> list[str]:
    if not loader.keeps_workers:
        return []
    return ["Turn off persistent_workers, whose generators run on from one epoch to the next."]


def _code(source: str) -> str:
    return indent(source, "    ")
