"""Several ranks. The quick tests fork theirs; the slow ones go through real launchers."""

import shlex
import signal
import socket
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest
from audit.launchers import IN_A_FILE, OWN_STORE, PROGRAMS, SCRIPTS, launched, torchrun
from toys import needs_fsdp

import trainmem as tm
from trainmem.launch.protocol import PLAN_VARIABLE
from trainmem.report.text import ranks_text

ACCELERATE = [OWN_STORE, PROGRAMS / "accelerate", "launch", "--multi_gpu", "--num_processes", "2"]
ACCELERATE += ["--rdzv_backend", "c10d", "--rdzv_conf", "store_type=file"]
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def ranked(audit):
    return partial(audit, "ranked.py")


def blamed(result):
    assert all(culprit.confirmed for culprit in result.culprits), result
    return [(culprit.carrier, culprit.ranks) for culprit in result.culprits]


def still_running(folder):
    found = (p.info["environ"] or {} for p in psutil.process_iter(["environ"]))
    return [each for each in found if each.get(PLAN_VARIABLE, "").startswith(str(folder))]


@pytest.mark.parametrize(
    ("fault", "verdict", "expected"),
    [
        ("rng", "diverged", [("rng", [1])]),
        pytest.param("fsdp+moments", "diverged", [("optimizer", [0, 1])], marks=needs_fsdp),
        slow("fsdp", "exact", [], marks=[pytest.mark.slow, needs_fsdp]),
        slow("zero", "exact", []),
        slow("zero+moments", "diverged", [("optimizer", [1])]),
        slow("noisy", "nondeterministic", []),
        slow("noisy+rng", "nondeterministic", [("rng", [1])]),
    ],
)
def test_a_fault_is_blamed_where_it_begins(ranked, fault, verdict, expected):
    result = ranked(fault)
    assert (result.verdict, result.world_size, blamed(result)) == (verdict, 2, expected)
    assert result.restored == ("no" if expected else "yes")
    assert all(culprit.stage == "not loaded" for culprit in result.culprits)


@pytest.mark.slow
def test_three_ranks_sum_in_another_order_after_a_resume(ranked):
    result = ranked("none", words=["--ranks", "3"])
    assert (result.verdict, result.restored, result.culprits) == ("diverged", "yes", [])
    assert "buckets" in result.reason


@pytest.mark.slow
def test_the_effect_of_one_ranks_loss(ranked):
    (culprit,) = ranked("long+rng", impact=True).culprits
    assert culprit.ranks == [1] and culprit.effect in ("harmless", "unclear")
    assert culprit.impact["peak"] < culprit.impact["margin"]


@pytest.mark.slow
def test_the_watcher_joins_no_collective(ranked, tmp_path):
    (plain := tmp_path / "plain").mkdir()
    subprocess.run([sys.executable, SCRIPTS / "ranked.py", "--out", plain], cwd=plain, check=True)
    assert ranked("none").verdict == "exact"
    for name in ("collectives-0", "collectives-1"):
        watched = [line for line in (tmp_path / name).read_text().splitlines() if "False" in line]
        assert set(watched) == {(plain / name).read_text().strip()}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raises", r"Rank 1 was the first.*a bad batch"),
        ("killed", r"Rank 1 was the first.*last words of rank 1"),
        slow("hangs", r"Rank 1 had got least far.*last words of rank 1"),
    ],
)
def test_one_ranks_failure_ends_them_all(ranked, tmp_path, fault, message):
    with pytest.raises(tm.InputError, match=f"(?s){message}"):
        ranked(fault, timeout=20, scratch=tmp_path)
    assert not still_running(tmp_path)


def test_many_ranks_take_few_words():
    assert ranks_text(list(range(1, 64)), 64) == "ranks 1 to 63"
    assert ranks_text(list(range(0, 64, 2)), 64) == "ranks 0, 2, 4 and others (32 in all)"


@pytest.mark.slow
def test_ctrl_c_ends_every_rank_and_frees_the_port(tmp_path):
    train = [*torchrun(2), SCRIPTS / "ranked.py", "--out", "{dir}", "--fault", "hangs"]
    train = shlex.join(map(str, train))
    words = ["audit", "--train", train, "--resume", train, "--scratch", tmp_path]
    process = subprocess.Popen([sys.executable, "-m", "trainmem", *words], cwd=tmp_path)
    while not (tmp_path / "hanging").exists():
        assert process.poll() is None
        time.sleep(0.1)
    (port,) = {each["MASTER_PORT"] for each in still_running(tmp_path) if "MASTER_PORT" in each}
    process.send_signal(signal.SIGINT)
    assert process.wait(30) and not still_running(tmp_path)
    socket.create_server(("127.0.0.1", int(port))).close()
    assert not list(tmp_path.glob("trainmem-*"))


@pytest.mark.slow
def test_two_agents_share_the_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    agent = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2", *IN_A_FILE]
    agent = f'{shlex.join(agent)} --rdzv-endpoint "$PWD/meeting-$$" "$@"'
    (tmp_path / "nodes.sh").write_text(f"{agent} &\n{agent}\nwait\n")
    result = launched([OWN_STORE, "sh", "nodes.sh"], "ranked.py", "rng", scratch=tmp_path, steps=3)
    assert blamed(result) == [("rng", [1])]


@pytest.mark.slow
def test_ranks_that_are_spawned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train = [sys.executable, SCRIPTS / "ranked.py", "--start", "spawn", "--out", "{dir}"]
    result = tm.audit_resume(train, [*train, "--resume", "--fault", "moments"], repair=False)
    assert [(each.carrier, each.ranks) for each in result.culprits] == [("optimizer", [1])]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "script", "fault", "expected"),
    [
        ([sys.executable], "with_lightning.py", "ddp+optimizer", [("optimizer", [0, 1])]),
        (torchrun(2), "with_trainer.py", "rng-of-rank-1", [("rng", [1])]),
        (ACCELERATE, "with_accelerate.py", "average", [("average", [0, 1])]),
    ],
    ids=["Lightning", "Trainer", "Accelerate"],
)
def test_frameworks(tmp_path, monkeypatch, launcher, script, fault, expected):
    """That one repair makes the runs agree also shows that the framework restores the rest."""
    monkeypatch.chdir(tmp_path)
    assert blamed(launched(launcher, script, fault, steps=3)) == expected
