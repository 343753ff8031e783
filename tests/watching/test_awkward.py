"""Awkward jobs give the same output, status and weights, watched or not."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("awkward.py")
WATCH = [sys.executable, "-m", "trainmem", "watch", "--record", "record"]
CASES = [
    "exports",
    "handlers_that_raise",
    "code_of_the_users",
    "workers",
    "unusual_tensors",
    "an_error_in_the_backward_pass",
    "joins_all_threads",
    "starts_a_helper",
    "fails_after_its_save",
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    options = {"cwd": tmp_path_factory.mktemp("jobs"), "capture_output": True, "text": True}
    command = [sys.executable, str(SCRIPT), *CASES]
    return [
        subprocess.run([*prefix, *command], **options)
        for prefix in ([], [*WATCH, "--strict", "--"])
    ]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_job_is_the_same(runs, case):
    plain, watched = (run.stdout.split(f"case {case}\n")[1].split("case ")[0] for run in runs)
    assert watched == plain
    assert plain.endswith("status 7\n" if case == "fails_after_its_save" else "status 0\n")


@pytest.mark.slow
def test_each_was_watched_to_its_end(runs):
    plain, watched = runs
    assert watched.returncode == plain.returncode == 0
    lines = watched.stderr.splitlines()
    assert sum(line.startswith("trainmem: Watching ") for line in lines) == len(CASES)
    others = [line for line in lines if not ("on 1 rank." in line or "starts over" in line)]
    assert others == plain.stderr.splitlines()


COUNTS_SIGNALS = """
import os, signal, sys, time
got = []
for number in (signal.SIGTERM, signal.SIGXCPU, signal.SIGRTMIN):
    signal.signal(number, lambda *_: got.append(time.monotonic()))
print(os.getpid(), flush=True)
while not got or time.monotonic() < got[0] + 0.3:
    time.sleep(0.01)
print(len(got))
sys.exit(7)
"""


@pytest.mark.parametrize("strict", [[], ["--strict"]])
@pytest.mark.parametrize(
    ("send", "number"),
    [(os.killpg, "SIGTERM"), (os.kill, "SIGXCPU"), (os.kill, "SIGRTMIN"), (os.kill, "SIGKILL")],
)
def test_a_signal_reaches_the_job_once(tmp_path, strict, send, number):
    command = [*WATCH, *strict, "--", sys.executable, "-c", COUNTS_SIGNALS]
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=tmp_path, **options) as watch:
        job = int(watch.stdout.readline())
        send(watch.pid, getattr(signal, number))
        try:
            output, _ = watch.communicate(timeout=20)  # it ends once the job's output is closed
        except subprocess.TimeoutExpired:
            os.kill(job, signal.SIGKILL)
            raise
    assert (output, watch.returncode) == (("", -9) if number == "SIGKILL" else ("1\n", 7))


@pytest.mark.parametrize(
    ("words", "status", "says"),
    [
        (["--", sys.executable, "-c", "pass"], 0, "No training of this command was recorded"),
        (["--strict", "--", sys.executable, "-I", "-c", "pass"], 4, "saw no update"),
    ],
)
def test_a_command_that_is_not_seen_to_train_is_not_passed_in_silence(
    tmp_path, words, status, says
):
    done = subprocess.run([*WATCH, *words], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == status and says in done.stderr
