"""The files of a `save_state` on several ranks: rank 0 writes PATH, and rank N writes PATH.rankN.

No rank waits for another. So a restore checks that the files which it can see belong to one save.
"""

from contextlib import suppress
from pathlib import Path

from trainmem.checkpoints.reader import Checkpoint
from trainmem.checkpoints.state_file import Header, SavedState, read_header
from trainmem.errors import InputError, warn
from trainmem.report.text import counted

_serials: dict[Path, int] = {}  # of this process's last save to, or restore from, each path


def file_of(path: Path, rank: int) -> Path:
    return path.with_name(f"{path.name}.rank{rank}") if rank else path


def next_serial(path: Path) -> int:
    _serials[path.absolute()] = serial = _serials.get(path.absolute(), 0) + 1
    return serial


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
    own = file_of(path, rank)
    header = read_header(found := own if own.exists() else path)
    if rank and path.exists() and rank >= ((first := read_header(path)).ranks or 1):
        found, header = path, first  # this rank's own file is left from a run on more ranks
    if header.ranks not in (None, ranks):
        _check_other_count(path, header, ranks)
    elif header.ranks is not None and header.rank != rank:
        _check_can_stand_in(header, own, rank)
    if ranks > 1:
        _check_one_save(path, header, min(ranks, header.ranks or ranks))
    _serials[path.absolute()] = header.serial
    return found


def _check_other_count(path: Path, header: Header, ranks: int) -> None:
    """Without shards, each rank's file holds the whole model and optimizer."""
    counts = f"{path} was saved on {counted(header.ranks or 1, 'rank')}, and this run has {ranks}"
    if header.sharded:
        raise InputError(
            f"{counts}. Each file holds one shard, so resume on as many ranks, or save with "
            "torch.distributed.checkpoint."
        )
    warn(
        f"{counts}. The weights and the optimizer are whole, but this rank gets the generators, "
        f"buffers and data position of rank {header.rank}, so the run will not continue exactly."
    )


def _check_can_stand_in(header: Header, own: Path, rank: int) -> None:
    missing = f"{own} with the state of rank {rank} is missing"
    if header.sharded or header.rank:
        raise InputError(f"{missing}; call save_state on every rank, and keep all of the files.")
    warn(
        f"{missing}, so this rank gets the generators, buffers and data position of rank 0; "
        "call save_state on every rank."
    )


def _check_one_save(path: Path, header: Header, ranks: int) -> None:
    for file in (file_of(path, rank) for rank in range(ranks)):
        other = read_header(file) if file.exists() else header
        if other.ranks is not None and other.serial != header.serial:
            raise InputError(
                f"{file} is from another save than this rank's file, so one save did not finish "
                "on every rank; go back to an earlier checkpoint."
            )
