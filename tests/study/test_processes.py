"""Real processes: local workers, a Dask cluster, and kills."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import studies

import trainmem as tm

# Dropout keeps the study on the loop engine. `gate` holds a worker in the middle of seed 2.
MODEL = """
import os, pathlib, time, torch

def gate(folder=pathlib.Path({folder!r})):
    if (folder / "armed").exists() and torch.initial_seed() == 2:
        (folder / "armed").unlink()
        (folder / "pid").write_text(str(os.getpid()))
        (folder / "pid").rename(folder / "held")
        time.sleep(120)

def net(shape, classes):
    gate()
    nn = torch.nn
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.Linear(64, classes))
"""
LINES = ("models = 'gated.py:net'", "optimizers = 'adamw'", "seeds = 4")


@pytest.fixture
def whole(tmp_path, undrawn):
    (tmp_path / "gated.py").write_text(MODEL.format(folder=str(tmp_path)))
    studies.succeeded(studies.run(tmp_path, *LINES, out="whole"))
    (tmp_path / "armed").touch()
    return tm.load(tmp_path / "whole").frame


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def start(folder, *options):
    command = [
        sys.executable,
        "-m",
        "trainmem",
        "run",
        folder / "study.toml",
        "--out",
        folder / "out",
        *options,
    ]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def held_worker(folder, run):
    until(lambda: (folder / "held").exists() or run.poll() is not None)
    return int((folder / "held").read_text())


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    "how", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.slow)]
)
def test_a_killed_run_leaves_no_workers_and_continues(tmp_path, whole, how):
    run = start(tmp_path, "--workers", "2")
    held_worker(tmp_path, run)
    until(lambda: len(list((tmp_path / "out").rglob("seed-*.parquet"))) == 3)
    assert "Another run is writing" in studies.refused(studies.run(tmp_path, *LINES))
    workers = psutil.Process(run.pid).children()
    run.send_signal(how)
    run.wait(60)
    until(lambda: all(map(gone, workers)))
    studies.succeeded(studies.run(tmp_path, *LINES))
    assert tm.load(tmp_path / "out").frame.equals(whole)


@pytest.mark.slow
def test_a_local_worker_that_dies_is_replaced(tmp_path, whole):
    run = start(tmp_path, "--workers", "2")
    os.kill(held_worker(tmp_path, run), signal.SIGKILL)
    assert run.wait(120) == 0 and tm.load(tmp_path / "out").frame.equals(whole)


@pytest.mark.slow
def test_a_cluster_without_a_shared_disk_survives_a_killed_worker(tmp_path, whole):
    import distributed

    # Each server is told its address, and none gets a dashboard on any other.
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(
        n_workers=0, scheduler_port=0, scheduler_kwargs={"dashboard": False}, **local
    ) as cluster:
        address = cluster.scheduler_address
        command = [
            sys.executable,
            "-m",
            "distributed.cli.dask_worker",
            address,
            "--no-nanny",
            "--no-dashboard",
        ]
        command += ["--nthreads", "2", "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
        run, workers = start(tmp_path, "--scheduler", address), []
        try:
            until(lambda: (tmp_path / "out" / "parts").exists())
            (tmp_path / "gated.py").unlink()  # the workers can only get it from the task
            workers = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(2)]
            os.kill(held_worker(tmp_path, run), signal.SIGKILL)
            assert run.wait(120) == 0
        finally:
            for process in (run, *workers):
                process.kill()
                process.wait()
    assert tm.load(tmp_path / "out").frame.equals(whole)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_the_manuals_tls_recipe_lets_in_only_holders_of_the_key(tmp_path, monkeypatch):
    import dask
    import distributed

    manual = (Path(__file__).parents[2] / "docs" / "studies.md").read_text()
    (recipe,) = re.findall(r"```bash\n(.*?)```", manual, re.DOTALL)
    shell = {"env": {**os.environ, "HOME": str(tmp_path)}, "capture_output": True, "text": True}
    printed = subprocess.run(["bash", "-ec", f"{recipe}env"], check=True, **shell).stdout
    variables = dict(re.findall(r"^(DASK_\w+)=(.*)", printed, re.MULTILINE))
    with dask.config.set(dask.config.merge(dask.config.config, dask.config.collect_env(variables))):
        security = distributed.Security()
    studies.write(tmp_path, "optimizers = 'sgd'", "seeds = 1")
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tls://"}
    with distributed.LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        processes=False,
        security=security,
        scheduler_port=0,
        scheduler_kwargs={"dashboard": False},
        worker_dashboard_address="127.0.0.1:0",
        **local,
    ) as cluster:
        address = cluster.scheduler_address
        assert address.startswith("tls://127.0.0.1")
        assert start(tmp_path, "--scheduler", address).wait(120) == 2
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        assert start(tmp_path, "--scheduler", address).wait(120) == 0
