"""What `trainmem watch` costs a whole job, workers included: watched over unwatched, in turns.

Usage: benchmarks/watch_cost.py [--pairs N] [--keep WHAT] -- COMMAND, where {dir} stands for a new
folder. With --keep, a job that keeps is compared with one that is only watched.
`benchmarks/jobs` has two jobs to try. The clock runs from the second update to the job's exit.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CLOCK = Path(__file__).parent / "jobs" / "clock"


def timed(command, *, watched):
    """Wall seconds, CPU seconds, peak megabytes, and the watcher's share by its own clock."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        words = [word.replace("{dir}", str(folder / "out")) for word in command]
        if watched or args.keep:
            watch = [sys.executable, "-m", "trainmem", "watch", "--record", f"{name}/r"]
            words = [*watch, "--keep", args.keep if watched else "", "--", *words]
        paths = os.pathsep.join(filter(None, [str(CLOCK), os.environ.get("PYTHONPATH")]))
        settings = {"PYTHONPATH": paths, "CLOCK_FILE": f"{name}/clock", "WANDB_MODE": "disabled"}
        with (folder / "log").open("w") as log:
            job = subprocess.Popen(words, env=os.environ | settings, stdout=log, stderr=log)
            _, status, usage = os.wait4(job.pid, 0)
        ended = time.time()
        output = (folder / "log").read_text()
        if status or "Watching has stopped" in output:
            sys.exit(output[-3000:])
        began, cpu_before = json.loads((folder / "clock").read_text())
        cost = json.loads((folder / "r" / "cost.json").read_text()) if watched else None
    cpu = usage.ru_utime + usage.ru_stime - cpu_before
    return ended - began, cpu, usage.ru_maxrss / 1024, cost


def summary(ratios):
    return f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--pairs", type=int, default=5)
parser.add_argument("--keep", default="")
parser.add_argument("command", nargs="+")
args = parser.parse_args()
plain, watched = [], []
for pair in range(args.pairs):
    for is_watched in (False, True) if pair % 2 else (True, False):
        (watched if is_watched else plain).append(timed(args.command, watched=is_watched))
pairs = list(zip(watched, plain, strict=True))
cost = watched[-1][3]
seconds = statistics.median(run[0] for run in plain)
print(f"unwatched: {seconds:.1f} s for {cost['updates']:,} updates and {cost['saves']} saves")
print("wall time:", summary([first[0] / second[0] for first, second in pairs]))
print("CPU time: ", summary([first[1] / second[1] for first, second in pairs]))
print(f"peak memory: {statistics.median(first[2] - second[2] for first, second in pairs):+.0f} MB")
shares = [run[3]["seconds"] / run[3]["job_seconds"] for run in watched]
print(f"by its own clock: {statistics.median(shares):.2%}")
