"""The setting, or the few lines, that mend what a framework loses by default. Each has a test."""

from trainmem.launch.suspect import BATCH_IN_HAND, Suspect
from trainmem.state.carriers import TABLE

_LIGHTNING = {
    "rng": "Lightning's checkpoints hold no random generator. Seed each batch in a callback: "
    "def on_train_batch_start(self, trainer, module, batch, index): "
    "seed_everything(hash((trainer.current_epoch, index, trainer.global_rank)) % 2**32, "
    "verbose=False). In place of shuffle=True, give the loader a DistributedSampler, also on one "
    "device, since Lightning seeds that by the epoch. If the data set augments at random without "
    "workers, also seed in on_train_epoch_start, with -1 for the index, and give the loader "
    "generator=torch.Generator().",
    "data": "After a save in mid-epoch, Lightning starts a plain DataLoader again from its first "
    "batch. Save at the ends of epochs, or use torchdata's StatefulDataLoader with its own "
    "sampler.",
}
_TRAINER = {
    "data": "Leave ignore_data_skip off, so that Trainer skips the batches that it has trained on.",
    "callback": "Pass restore_callback_states_from_checkpoint=True to TrainingArguments. A "
    "callback of your own must also subclass ExportableState.",
}
_ACCELERATE = {
    "data": "save_state does not keep a loader's position. Pass dataloader_config="
    "DataLoaderConfiguration(use_seedable_sampler=True, data_seed=0) to Accelerator, and give the "
    "loader generator=torch.Generator(). Call loader.set_epoch(epoch) in each epoch, and go "
    "through the first one with accelerator.skip_first_batches(loader, batches_done).",
    "object": "Pass it to accelerator.register_for_checkpointing before save_state and load_state. "
    "It needs state_dict and load_state_dict for that.",
}
_BY_LIBRARY = {
    "lightning": _LIGHTNING,
    "lightning_fabric": _LIGHTNING,
    "pytorch_lightning": _LIGHTNING,
    "transformers": _TRAINER,
    "accelerate": _ACCELERATE,
}


def cure_for(library: str | None, suspect: Suspect, carrier: str) -> str:
    """`library` is the one that writes the checkpoint. Empty if the usual advice fits."""
    cures = _BY_LIBRARY.get(library or "", {})
    is_absent = suspect.lost is not None and suspect.lost.cause == "absent"
    if suspect.in_callback:
        return cures.get("callback", "")
    if suspect.is_variable and suspect.name != BATCH_IN_HAND:
        return ""
    if TABLE[carrier].is_saved and is_absent:
        return cures.get("object", "")
    return cures.get(carrier, "") if is_absent or suspect.lost is None else ""
