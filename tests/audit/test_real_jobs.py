"""The frameworks, sizes and habits of real training jobs."""

import os
import shutil
import sqlite3
import sys
from types import SimpleNamespace

import pytest
import torch
from audit.launchers import SCRIPTS, causes, python_named
from toys import needs_fsdp

import trainmem as tm
from trainmem.audit.inside.actions.gaps import GapSum
from trainmem.audit.proving.search import Search, TrialResult
from trainmem.launch import job, processes
from trainmem.launch.process.store import SnapshotStore
from trainmem.observe.discovery import live
from trainmem.observe.tracking.records import UpdateRecord
from trainmem.state import rng


def check_pair(exact, lost, ranks=(0,)):
    assert (exact.restored, exact.verdict, exact.notes) == ("yes", "exact", []), exact
    assert list(causes(lost).values()) == ["optimizer"], lost
    assert lost.culprits[0].ranks == list(ranks)


def fresh(python, script, fault):
    train = [python, SCRIPTS / script, "--out", "{dir}", "--fault", fault]
    return tm.audit_resume(train, [*train, "--resume"], timeout=120)


@pytest.mark.slow
@needs_fsdp
@pytest.mark.parametrize("kind", ["fsdp1", "fsdp1+orig", "fsdp2", "pipeline"])
def test_sharded_and_pipelined(audit, kind):
    exact, lost = (audit("parallel.py", kind + fault) for fault in ("", "+lost"))
    check_pair(exact, lost, ranks=(0, 1))
    assert exact.runs == 3 and None not in exact.loss["resumed"][-4:]


@pytest.mark.slow
@pytest.mark.parametrize("stage", "123")
def test_deepspeed(stage, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    python = python_named("TRAINMEM_PYTHON_DEEPSPEED")
    exact, lost = (fresh(python, "parallel.py", f"zero+{stage}{fault}") for fault in ("", "+lost"))
    check_pair(exact, lost, ranks=(0, 1))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["8bit", "float8"])
def test_torchao(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = fresh(python_named("TRAINMEM_PYTHON_DEEPSPEED"), "awkward.py", f"{kind}+lost")
    assert causes(result) == {"optimizer.state": "optimizer"}


def test_compiled_code_runs_uncompiled(audit):
    result = audit("awkward.py", "compiled")
    assert result.passed and "torch.compile was turned off" in result.notes[0]


def test_a_backward_pass_through_the_engine_has_a_loss(audit):
    """The script also checks that no old output is kept alive, and has two dtypes in a storage."""
    exact, lost = (audit("awkward.py", fault) for fault in ("engine", "engine+lost"))
    check_pair(exact, lost)
    assert None not in exact.loss["reference"]


def test_a_kernel_of_each_process_is_not_lost_state(audit):
    result = audit("awkward.py", "kernel")
    assert result.restored == "unknown" and "kernels" in result.reason


@pytest.mark.parametrize("fault", ["large+noisy+lost", "large+again+lost"])
def test_a_large_state_takes_little_scratch(audit, fault, tmp_path, monkeypatch):
    peaks, is_over, lines = [], job.Job.is_over, []

    def measured(self):
        if over := is_over(self):
            files = {f.stat().st_ino: f.stat().st_size for f in tmp_path.rglob("*") if f.is_file()}
            peaks.append(sum(files.values()))
        return over

    monkeypatch.setattr(job.Job, "is_over", measured)
    result = audit("awkward.py", fault, scratch=tmp_path, announce=lines.append)
    assert causes(result) == {"optimizer.state": "optimizer"}
    assert result.culprits[0].stage == "not loaded" and result.compared >= 7
    checkpoint = 3 * 4 * (3 * 1200 * 1201 + 2 * 64 * 1200)
    assert max(peaks) < 5.2 * checkpoint and "the checkpoint has 53.8 MB" in lines[1]


def test_a_value_that_all_ranks_have_is_kept_once(tmp_path):
    values = [torch.arange(2**22 + 1.0), torch.zeros(3)]
    for rank in range(3):
        SnapshotStore(str(tmp_path), rank).put("values.pt", values, pooled_as="values")
    assert sum(file.stat().st_size for file in tmp_path.rglob("*")) < 1.1 * values[0].nbytes
    assert all(
        map(
            torch.equal,
            SnapshotStore(str(tmp_path), 2).get("values.pt", pooled_as="values"),
            values,
        )
    )


def test_a_small_disk_is_refused_after_the_first_save(audit, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=400_000))
    with pytest.raises(tm.InputError, match=r"may need 6\d\d kB .* --no-repair"):
        audit("awkward.py", "none")


def test_a_save_that_misses_the_folder_never_reaches_the_bucket(audit, tmp_path):
    with sqlite3.connect(tmp_path / "bucket.db") as bucket:
        bucket.execute("create table objects as select 'precious' as body")
    with pytest.raises(tm.InputError, match=r"awkward.py:\d+ that did not reach \{dir\}"):
        audit("awkward.py", "bucket")
    assert bucket.execute("select body from objects").fetchall() == [("precious",)]
    bucket.close()


def test_a_script_that_saves_only_at_its_end(audit):
    complete, lost = (audit("awkward.py", fault) for fault in ("end", "end+lost"))
    assert (complete.restored, complete.compared, complete.passed) == ("unknown", 0, False)
    assert (lost.restored, [c.path for c in lost.culprits]) == ("no", ["optimizer.state"])
    assert "No update could be compared" in str(lost)
    for data in (complete.to_dict(), lost.to_dict()):
        assert data["verdict"] is data["damage"]["weights"] is data["lost_at"] is None


def test_each_ranks_device_generator_goes_by_one_name(monkeypatch):
    generators = [torch.Generator() for _ in range(8)]
    names, checksums = set(), set()
    for rank, generator in enumerate(generators):
        backend = SimpleNamespace(is_initialized=lambda: True, default_generators=generators)
        backend.current_device = lambda rank=rank: rank
        monkeypatch.setattr(rng, "_backends", lambda backend=backend: {"cuda": backend})
        names |= {name for name, a in live.global_adapters().items() if a.generator is generator}
    for seed in range(2):
        generator.manual_seed(seed)
        (record := UpdateRecord()).add_pass(
            SimpleNamespace(module=torch.nn.Identity(), on_device=True)
        )
        checksums.add(record.rng)
    assert (len(names), len(checksums)) == (1, 2)


def test_two_overflows_are_one_skipped_update():
    first, second = torch.tensor([torch.inf, 1, 2]), torch.tensor([torch.inf, torch.inf, 2])
    assert GapSum("gradients").add([first], [second]).squares == 0
    assert GapSum("gradients").add([torch.ones(3)], [second]).squares == torch.inf


def test_a_repair_that_times_out_proves_nothing():
    def attempt(sets):
        return [
            TrialResult(len(names) == 2, frozenset(names), known=names != ("a",)) for names in sets
        ]

    search = Search(attempt)
    assert search.least([["a", "b"]]) == [("a",), ("b",)]
    assert search.is_needed(("a",)) and not search.is_needed(("b",))


def test_only_the_end_of_a_long_output_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "_LONGEST_OUTPUT", 4000)
    code = (
        "import time\nfor _ in range(30): print('x' * 999); time.sleep(0.01)\nprint('last words')"
    )
    command = [sys.executable, "-c", code, "{dir}"]
    with pytest.raises(tm.InputError, match="last words"):
        tm.audit_resume(command, command, debug=tmp_path)
    assert os.path.getsize(tmp_path / "run-1/output.txt") < 5000  # noqa: PTH202
