"""The folder of --debug: all that is needed to see afterwards what an audit did, and why.

It holds no tensor, no batch and no environment variable.
"""

import json
import logging
import platform
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainmem import __version__
from trainmem.errors import InputError
from trainmem.launch.events import Broken, Ended, Heard, Kept, Logged, Note
from trainmem.launch.protocol import PLAN
from trainmem.launch.runs import Run

log = logging.getLogger("trainmem.audit")  # the parent of every logger of the audit
HEARD = "events.jsonl"


@contextmanager
def logging_to(folder: Path | None) -> Iterator[None]:
    if folder is None:
        yield
        return
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder; name a new one for --debug.")
    folder.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(folder / "log.txt", encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(module)s: %(message)s"))
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    log.debug("trainmem %s, Python %s, %s", __version__, sys.version, platform.platform())
    try:
        yield
    except BaseException:
        log.debug("The audit ended without a result.", exc_info=True)
        raise
    finally:
        log.setLevel(level)
        log.removeHandler(handler)
        handler.close()


def keep_run(run: Run, folder: Path) -> None:
    """Its plan, output and events."""
    source = Path(run.folder)
    target = folder / source.name
    target.mkdir()
    for file in (source / PLAN, *source.glob("output*.txt")):
        shutil.copyfile(file, target / file.name)
    ending = Ended(run.status, run.hung, run.failed_rank)
    heard = [Heard(rank, event) for rank, event in (*run.heard, (0, ending))]
    (target / HEARD).write_bytes(b"".join(line.encoded() for line in heard))
    for rank, event in run.heard:
        for line in _lines(event):
            log.debug("%s, rank %d: %s", source.name, rank, line)
    log.debug("%s made %d updates after its sync point: %s", source.name, len(run.updates), ending)


def _lines(event: object) -> list[str]:
    if isinstance(event, Logged | Note):
        return [event.text]
    if isinstance(event, Broken):
        return [event.traceback]
    if isinstance(event, Kept):
        return [f"Passed over {v.path} ({v.type_name}): {v.reason}." for v in event.passed_over]
    return []


def keep_result(report: str, data: dict[str, object], folder: Path) -> None:
    (folder / "result.txt").write_text(report + "\n", encoding="utf-8", errors="backslashreplace")
    (folder / "result.json").write_text(json.dumps(data, indent=1, default=str))
