"""The files of a `save_state` on several ranks: rank 0 writes PATH, and rank N writes PATH.rankN.

No rank waits for another. So each keeps its previous file until all have written their new one, and
a restore takes the newest save that every rank has.
"""

import glob
import os
import shutil
from contextlib import suppress
from pathlib import Path

from trainmem.errors import InputError, warn
from trainmem.files import replacing
from trainmem.report.text import counted
from trainmem.state.checkpoints.reader import Checkpoint
from trainmem.state.checkpoints.state_file import Header, SavedState, read_header

# If another rank removes a file while it is being opened, torch raises RuntimeError.
_GONE_OR_FOREIGN = (InputError, OSError, RuntimeError)
_serials: dict[Path, int] = {}  # of this process's last save to, or restore from, each path


def file_of(path: Path, rank: int) -> Path:
    return path.with_name(f"{path.name}.rank{rank}") if rank else path


def next_serial(path: Path) -> int:
    _serials[path.absolute()] = serial = _serials.get(path.absolute(), 0) + 1
    return serial


def _kept(file: Path) -> list[Path]:
    """The previous versions that `keep_previous` made, and no file of the user's of such a name."""
    kept = []
    for candidate in sorted(file.parent.glob(f"{glob.escape(file.name)}.previous-*")):
        with suppress(*_GONE_OR_FOREIGN):
            header = read_header(candidate)
            if header.ranks != 1 and candidate.name == f"{file.name}.previous-{header.serial}":
                kept.append(candidate)
    return kept


def _versions(file: Path) -> dict[int, Path]:
    """By serial. Another rank may remove an old one just now."""
    versions = {}
    for version in (*_kept(file), file):
        with suppress(*_GONE_OR_FOREIGN):
            versions[read_header(version).serial] = version
    return versions


def keep_previous(path: Path, rank: int, ranks: int) -> None:
    """Before this rank's file is replaced."""
    file = file_of(path, rank)
    if ranks > 1 and file.is_file() and not file.is_symlink():
        with suppress(InputError):  # it is no saved state
            kept = file.with_name(f"{file.name}.previous-{read_header(file).serial}")
            try:
                os.link(file, kept)
            except FileExistsError:
                return
            except OSError:  # a mounted bucket has no links
                with replacing(kept) as draft:
                    shutil.copyfile(file, draft)


def drop_previous(path: Path, ranks: int, serial: int) -> None:
    """The last rank to finish a save does it for all."""
    files = [file for file in (file_of(path, rank) for rank in range(ranks)) if file.exists()]
    if all(serial in _versions(file) for file in files):
        for old in (old for file in files for old in _kept(file)):
            if not old.name.endswith(f".previous-{serial}"):  # the next save may have begun
                old.unlink(missing_ok=True)


def mark_as_saved(path: Path, rank: int) -> None:
    """A script that gives each rank a path of its own expects to find something there."""
    if rank:
        with suppress(OSError):  # rank 0's file is there already, or else replaces the link
            path.symlink_to(file_of(path, rank).name)


def other_ranks(checkpoint: Checkpoint) -> dict[int, Path]:
    """The files that belong with one of rank 0, by rank."""
    if not isinstance(checkpoint.content, SavedState) or checkpoint.content.header.rank:
        return {}
    header = checkpoint.content.header
    files = {rank: file_of(checkpoint.path, rank) for rank in range(1, header.ranks or 1)}
    return {rank: file for rank, file in files.items() if file.exists()}


def file_to_restore(path: Path, rank: int, ranks: int) -> Path:
    of_rank = file_of(path, rank)
    header = read_header(chosen := of_rank if of_rank.exists() else path)
    if rank and path.exists() and rank >= ((first := read_header(path)).ranks or 1):
        chosen, header = path, first  # this rank's own file is left from a run on more ranks
    if header.ranks not in (None, ranks):
        _check_other_count(path, header, ranks)
    elif header.ranks is not None and header.rank != rank:
        _check_can_stand_in(header, of_rank, rank)
    return _of_a_whole_save(path, chosen, header)


def _check_other_count(path: Path, header: Header, ranks: int) -> None:
    """Without shards, each rank's file holds the whole model and optimizer."""
    counts = f"{path} was saved on {counted(header.ranks or 1, 'rank')}, and this run has {ranks}"
    if header.sharded:
        raise InputError(
            f"{counts}. Each file holds one shard, so resume on as many ranks, or save with "
            "torch.distributed.checkpoint."
        )
    warn(
        f"{counts}. The weights and the optimizer are whole, but each rank has other batches "
        "and random draws, so the run will not continue exactly."
    )


def _check_can_stand_in(header: Header, of_rank: Path, rank: int) -> None:
    missing = f"{of_rank} with the state of rank {rank} is missing"
    if header.sharded or header.rank:
        raise InputError(f"{missing}; call save_state on every rank, and keep all of the files.")
    warn(
        f"{missing}, so this rank gets the generators, buffers and data position of rank 0; "
        "call save_state on every rank."
    )


def _of_a_whole_save(path: Path, chosen: Path, header: Header) -> Path:
    """`chosen`, or its previous version if a kill came before every rank had saved."""
    files = (file_of(path, rank) for rank in range(header.ranks or 1))
    alike = [f for f in files if f.exists() and read_header(f).ranks == header.ranks is not None]
    serials = [set(_versions(file)) for file in {chosen, *alike}]
    if not (whole := set.intersection(*serials)):
        raise InputError(
            f"The files beside {path} are from different saves, so one save did not finish on "
            "every rank; go back to an earlier checkpoint."
        )
    # Beyond every serial on the disk, so that what a killed save left never passes for the next.
    _serials[path.absolute()] = newest = max(set.union(*serials))
    if max(whole) < newest:
        warn(
            f"The last save to {path} did not finish on every rank, so the one before is restored."
        )
    return _versions(chosen)[max(whole)]
