"""The folder of --debug: all that is needed to see afterwards what an audit did, and why.

It holds no tensor and no batch, and all that goes into it is masked by the rule in `privacy`.
"""

import json
import logging
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from trainmem import __version__, privacy
from trainmem.errors import InputError
from trainmem.launch.events import Attached, Broken, Ended, Heard, Kept, Logged, Note
from trainmem.launch.protocol import PLAN, Message, decoded
from trainmem.launch.runs import Run

log = logging.getLogger("trainmem.audit")  # the parent of every logger of the audit
HEARD = "events.jsonl"
_QUOTED_OUTPUT = re.compile(r"\n  \| .*")


class _MaskingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # An error quotes the end of the script's output, which that run's own file has.
        text = _QUOTED_OUTPUT.sub("", super().format(record))
        return str(privacy.masked_data(text))


@contextmanager
def logging_to(folder: Path | None) -> Iterator[None]:
    if folder is None:
        yield
        return
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder; name a new one for --debug.")
    folder.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(folder / "log.txt", encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(_MaskingFormatter("%(asctime)s %(module)s: %(message)s"))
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


def keep_run(run: Run, command: list[str], folder: Path) -> None:
    """Its plan, output and events."""
    source = Path(run.folder)
    target = folder / source.name
    target.mkdir()
    launch = decoded((source / PLAN).read_bytes())
    (target / PLAN).write_bytes(privacy.masked_data(launch).encoded())
    for file in source.glob("output*.txt"):
        output = privacy.shareable_output(file.read_bytes().decode(errors="replace"), command)
        (target / file.name).write_text(output, encoding="utf-8")
    ending = Ended(run.status, run.hung, run.failed_rank)
    heard = [Heard(rank, _masked_words(event)) for rank, event in (*run.heard, (0, ending))]
    heard = privacy.masked_data(heard)
    (target / HEARD).write_bytes(b"".join(line.encoded() for line in heard))
    for rank, event in run.heard:
        for line in _lines(event):
            log.debug("%s, rank %d: %s", source.name, rank, line)
    log.debug("%s made %d updates after its sync point: %s", source.name, len(run.updates), ending)


def _masked_words(event: Message) -> Message:
    if isinstance(event, Attached):
        return replace(event, words=privacy.masked_command(event.words))
    return event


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
