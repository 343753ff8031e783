"""Counting against deeptime, and the time and memory of `trainmem stream` on long CSV files.

python benchmarks/stream_speed.py
"""

import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

RUNS, STATES = 10, 8


def paths(rows: int):
    import numpy as np

    from trainmem import sa

    matrix = np.random.default_rng(0).dirichlet(np.ones(STATES), STATES)
    return sa.sample(sa.markov(matrix), rows // RUNS, runs=RUNS).astype(np.int32)


def write(file: str, rows: int) -> None:
    import numpy as np
    import pyarrow as pa
    from pyarrow import csv

    states = paths(rows)
    run, step = np.indices(states.shape).reshape(2, -1)
    labels = pa.array([f"label {index}" for index in range(STATES)]).take(states.ravel())
    csv.write_csv(pa.table({"run": run, "t": step, "state": labels}), file)


def counting() -> None:
    import numpy as np
    from deeptime.markov import TransitionCountEstimator

    from trainmem.streams.mimic import transition_counts
    from trainmem.streams.sequences import Sequences

    states = paths(10_000_000)
    labels, names = list(map(str, range(STATES))), list(map(str, range(RUNS)))
    starts = np.arange(RUNS) * states.shape[1]

    def ours():
        return transition_counts(Sequences(states.ravel(), labels, starts, np.arange(RUNS), names))

    def theirs():
        return TransitionCountEstimator(1, "sliding").fit_fetch(list(states)).count_matrix

    assert (ours() == theirs()).all()
    mine, other = (min(timeit.repeat(count, number=1, repeat=3)) for count in (ours, theirs))
    print(f"Counting 10M rows: {mine:.3f} s, deeptime {other:.3f} s ({other / mine:.1f}×)")


def main() -> None:
    # This process stays small, since a child's peak memory starts from its parent's.
    with tempfile.TemporaryDirectory() as folder:
        file = str(Path(folder, "log.csv"))
        for rows in (1_000_000, 2_500_000, 5_000_000, 10_000_000):
            subprocess.run([sys.executable, __file__, file, str(rows)], check=True)
            command = ["-m", "trainmem", "stream", file, "--group", "run", "--time", "t"]
            start = time.perf_counter()
            child = subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(child.pid, 0)
            assert status == 0
            peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
            print(f"{rows:>11,} rows: {time.perf_counter() - start:5.1f} s, peak {peak:.0f} MB")
    counting()


if __name__ == "__main__":
    write(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else main()
