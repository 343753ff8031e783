"""Audits whose runs are read from stored events, for tests of judging and wording.

No process starts. If the audit comes to ask for other runs, or the events change, record them
again with `python tests/audit/stored.py`.
"""

import gzip
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import trainmem as tm
from trainmem.audit import auditing
from trainmem.launch import events, side_by_side
from trainmem.launch.debug import HEARD
from trainmem.launch.launcher import Launcher
from trainmem.launch.protocol import decoded
from trainmem.launch.runs import Run

HERE = Path(__file__).parent
AUDITS = {
    "exact": ("stepwise.py", "scaler-is-kept", {"steps": 8}),
    "prefetch": ("flat.py", "prefetch", {}),
    "optimizer": ("trainer_class.py", "opt", {"after": 6, "steps": 3}),
    "noisy": ("rounding.py", "float32", {"steps": 6}),
    "noisy generator": ("rounding.py", "unseeded+draws", {"steps": 6}),
    "two runs": ("rounding.py", "half", {"steps": 3, "repair": False}),
    "effects": ("rounding.py", "long+draws+zeroed", {"impact": True}),
    "latent": ("late.py", "milestones", {"steps": 3}),
    "unknown": ("late.py", "still", {"steps": 3}),
}
_OF_THE_MACHINE = (events.Attached, events.Imported, events.Logged, events.Joined, events.Usage)


def _file(name):
    return HERE / "stored" / f"{name.replace(' ', '-')}.jsonl.gz"


def stored(name, command="python train.py --out {dir}", **options):
    heard = map(decoded, gzip.decompress(_file(name).read_bytes()).splitlines())

    class Replaying(Launcher):
        def _together(self, orders):
            self.started += len(orders)
            run = Run(str(self.scratch / f"run-{self.started}"))
            run.checkpoint.mkdir(parents=True)
            for line in heard:
                if isinstance(line.event, events.Ended):
                    return [replace(run, status=line.event.status)]
                run.add(line.rank, line.event)
            raise AssertionError(
                f"The audit asks for a run that is not stored: {orders[0].purpose}"
            )

    with mock.patch.object(auditing, "Launcher", Replaying):
        result = tm.audit_resume(command, command, **AUDITS[name][2], **options)
    assert next(heard, None) is None, "The audit has not asked for all the stored runs."
    return result


def _record(name, script, fault, options):
    train = ["OMP_NUM_THREADS=1", sys.executable, HERE / "scripts" / script]
    train += ["--out", "{dir}", "--fault", fault]
    with tempfile.TemporaryDirectory() as folder:
        result = tm.audit_resume(train, [*train, "--resume"], debug=folder, **options)
        files = (Path(folder, f"run-{number + 1}", HEARD) for number in range(result.runs))
        lines = [line for file in files for line in file.read_bytes().splitlines(keepends=True)]
    kept = [line for line in lines if not isinstance(decoded(line).event, _OF_THE_MACHINE)]
    _file(name).parent.mkdir(exist_ok=True)
    _file(name).write_bytes(gzip.compress(b"".join(kept), mtime=0))


if __name__ == "__main__":
    side_by_side.MOST_AT_ONCE = 1
    for name, audit in AUDITS.items():
        _record(name, *audit)
