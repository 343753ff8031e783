"""Noise that is another in each run of an audit, and the same each time that the test runs.

Its count lies in the environment, where no audit looks for state and no checkpoint holds it.
"""

import hashlib
import json
import os
import sys
from pathlib import Path


def _kind_of_run(file):
    plan = json.loads(file.read_text())["plan"]
    return [plan["@"], sorted(plan.get("repair", []))]


def _name_of_this_run():
    """Not its number, which depends on how many runs go side by side."""
    if not (variable := os.environ.get("TRAINMEM_AUDIT_PLAN")):
        return str(os.getpid())
    file = Path(variable)
    number = int(file.parent.name.removeprefix("run-"))
    earlier = [_kind_of_run(file.parents[1] / f"run-{n}" / file.name) for n in range(1, number)]
    kind = _kind_of_run(file)
    fault = sys.argv[sys.argv.index("--fault") + 1] if "--fault" in sys.argv else ""
    return json.dumps([kind, earlier.count(kind), os.environ.get("RANK"), fault])


def urandom(size):
    if "RUN_NOISE_NAME" not in os.environ:
        os.environ["RUN_NOISE_NAME"] = _name_of_this_run()
    name = os.environ["RUN_NOISE_NAME"]
    draws = os.environ["RUN_NOISE_DRAWS"] = str(int(os.environ.get("RUN_NOISE_DRAWS", "0")) + 1)
    return hashlib.shake_128(f"{name} {draws}".encode()).digest(size)


def seed():
    return int.from_bytes(urandom(4), "big")
