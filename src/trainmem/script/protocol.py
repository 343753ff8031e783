"""What passes between the audit and a watched process: a plan going in, events coming out."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

PLAN_VARIABLE = "TRAINMEM_AUDIT_PLAN"
MADE = "made.jsonl"  # in scratch: the paths that the runs have created outside it
# A suspect that is no variable: the order of the batches, hidden in some iterator.
BATCH_ORDER = "data:order"


@dataclass(frozen=True)
class Plan:
    scratch: str  # everything under it may be written
    dir: str  # what {dir} stands for
    out: str  # this run's own folder
    resuming: bool = False
    after: int = 1  # the least update that the audited save may follow
    steps: int | None = None  # stop this many updates after the save
    rows: int | None = None  # the number of rows that the reference has after its save
    ends: bool = False  # whether the reference ended there by itself
    seed: int | None = None
    deterministic: bool = False
    knows_dir: bool = True  # whether the command or its working folder mention {dir}
    reference: str | None = None  # the reference run's folder
    repeat: str | None = None  # the second training run's folder
    sites: list[list[str]] = field(default_factory=list)  # where training calls a module
    functions: list[str] = field(default_factory=list)  # those that hold the training loop
    join: list[Any] | None = None  # function, line and visit from which both runs go one way
    keep_batches: bool = False
    repair: list[str] = field(default_factory=list)
    save_block: list[Any] | None = None  # function, first line, last line and update
    undo_only: str | None = None

    def write(self) -> Path:
        path = Path(self.out, "plan.json")
        path.write_text(json.dumps(asdict(self)))
        return path

    @classmethod
    def read(cls, path: str) -> "Plan":
        return cls(**json.loads(Path(path).read_text()))

    @property
    def events(self) -> Path:
        return Path(self.out, "events.jsonl")

    @property
    def lifeline(self) -> Path:
        """The audit holds a lock on this file for as long as the run may live."""
        return Path(self.out, "lifeline")


def event_line(event: str, **fields: Any) -> bytes:
    return json.dumps({"event": event, **fields}).encode() + b"\n"
