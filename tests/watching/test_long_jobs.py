"""A thousand ranks and a year: the record stays bounded, and the watch is never silent."""

import json
import threading
import warnings
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from watching.jobs import apart, run, train, watched

from trainmem.records import log
from trainmem.records.rows import Row, RowWriter
from trainmem.watching import budget, store, telling
from trainmem.watching.disk import Disk
from trainmem.watching.life import Life
from trainmem.watching.store import RankStore, RankVerdict, SaveId

SAVE = SaveId(1, 4, 0)


def update(model, optimizer):
    model(torch.ones(2)).sum().backward()
    optimizer.step()


def trained(layers=1, updates=2):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for _ in range(updates):
        update(model, optimizer)
    return model, optimizer


def saves_in(folder):
    return [save["step"] for save in Life(folder / "record").to_dict()["saves"]]


def test_old_rows_are_thinned_and_still_counted(tmp_path):
    writer = RowWriter(tmp_path, 0, 1, most_bytes=20_000)
    for start, steps in ((1, range(1, 3002)), (2, range(2991, 9000))):
        writer.begin(start, {}, watched=True)
        for first in range(0, len(steps), 50):
            writer.write(Row(step, start, [0.1], {}, {"loss": 1.0}) for step in steps[first:][:50])
            assert (tmp_path / log.STEPS).stat().st_size <= 20_000
    life = Life(tmp_path).to_dict()
    assert (life["updates"], life["repeated_updates"]) == (3001 + 6009, 11)
    kept = [row["step"] for row in log.read_record(tmp_path).rows]
    assert kept[-50:] == list(range(8950, 9000)) and sum(step < 2991 for step in kept) > 10


def test_only_the_newest_saves_keep_their_fingerprints(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "KEPT_FINGERPRINTS", 2)
    (notes := tmp_path / "record" / "saves" / "notes.txt").parent.mkdir(parents=True)
    notes.touch()
    run(tmp_path, until=21)
    assert len(list(notes.parent.iterdir())) == 5 and notes.exists()
    run(tmp_path, resume=4, until=5)
    (resume,) = Life(tmp_path / "record").to_dict()["resumes"]
    assert (resume["step"], resume["restored"]) == (4, "unknown")


def test_over_its_budget_it_leaves_things_out_and_says_so(tmp_path, monkeypatch):
    for name in ("_SAMPLING_SHARE", "_SEARCHING_SHARE", "_WHOLE_SHARE", "_FREE_SECONDS"):
        monkeypatch.setattr(budget, name, 0)
    monkeypatch.setattr("trainmem.watching.run.FIRST_UPDATES", 16)
    run(tmp_path, until=42)
    run(tmp_path, resume=40, until=42)
    run(tmp_path, "rng", resume=40, until=42)
    life = Life(tmp_path / "record")
    assert [resume["restored"] for resume in life.to_dict()["resumes"]] == ["yes", "no"]
    assert "After 10 saves it took no" in " ".join(str(life).split())
    method = life.to_dict()["findings"][-1]["method"]
    assert "sampled the state at 21 of 46 updates" in method
    assert "of 10 saves it read the state where it had found it before" in method


def test_a_distributed_save_is_noted_once_and_one_that_fails_is_not_written(tmp_path):
    class FullDisk(dcp.FileSystemWriter):
        def finish(self, *args, **kwargs):
            raise OSError("full")

    @watched(tmp_path)
    def job():
        model, optimizer = trained(layers=30)
        dcp.save(model.state_dict(), checkpoint_id=tmp_path / "whole")
        for writer in (FullDisk, dcp.FileSystemWriter):
            update(model, optimizer)
            saving = dcp.async_save(model.state_dict(), storage_writer=writer(tmp_path / "later"))
            saving.add_done_callback(lambda _: done.set())
            done.wait()
            done.clear()

    done = threading.Event()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        apart(job)
    assert saves_in(tmp_path) == [2, 4]
    assert len((tmp_path / "record" / "saves.jsonl").read_text().splitlines()) == 5


def test_weights_that_are_written_with_no_state_dict_are_a_save(tmp_path):
    @watched(tmp_path)
    def job():
        model, optimizer = trained()
        torch.save({"predictions": torch.ones(7)}, tmp_path / "log.pt")
        update(model, optimizer)
        torch.save([weight.detach() for weight in model.parameters()], tmp_path / "last.pt")

    apart(job)
    assert saves_in(tmp_path) == [3]


def test_it_says_so_if_it_sees_no_save_or_no_optimizer(tmp_path, capsys):
    apart(watched(tmp_path)(trained))
    assert "No save has been seen" in capsys.readouterr().err
    apart(watched(tmp_path)(lambda: nn.Linear(2, 1)(torch.ones(2)).backward()))
    assert "steps no torch optimizer" in capsys.readouterr().err


def test_nothing_is_read_while_a_graph_is_captured(tmp_path, monkeypatch, capsys):
    @watched(tmp_path)
    def job():
        model, optimizer = trained()
        monkeypatch.setattr("trainmem.observe.compat.pytorch.is_capturing", lambda: True)
        for name in ("item", "__float__", "cpu"):
            monkeypatch.setattr(torch.Tensor, name, None)
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        monkeypatch.undo()
        assert "stopped" not in capsys.readouterr().err
        model(torch.ones(2)).sum().backward()

    apart(job)
    assert "whose replays cannot be seen" in capsys.readouterr().err


def test_a_strict_watch_does_not_pass_a_resume_of_which_it_knows_nothing(tmp_path, monkeypatch):
    statuses = []
    monkeypatch.setattr(telling.os, "_exit", statuses.append)
    train(tmp_path, until=4)
    apart(watched(tmp_path, strict=True)(train), tmp_path, resume=4, until=5)
    assert statuses == [4]


def tell(record, ranks, verdicts):
    disk = Disk()
    for rank, verdict in verdicts.items():
        (ranks_store := RankStore(record, rank)).folder.mkdir(exist_ok=True)
        teller = telling.Teller(ranks_store, ranks, disk, strict=False)
        teller.tell(2, verdict, "model", may_end=True)
    teller.finish()
    disk.close()


def test_reads_and_files_grow_no_faster_than_the_ranks(tmp_path, monkeypatch, capsys):
    reads = Counter()
    opening = Path.open

    def counting(path, mode="r", *args, **kwargs):
        reads[mode] += 1
        return opening(path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", counting)
    ranks = 1000
    losses = {rank: [("rng", "generator")] if rank % 2 else [] for rank in reversed(range(ranks))}
    tell(tmp_path, ranks, {r: RankVerdict(ranks, save=SAVE, lost=losses[r]) for r in losses})
    assert reads["rb"] < ranks and len(list(tmp_path.rglob("*.*"))) <= ranks + 1
    said = capsys.readouterr().err
    assert "on 1,000 ranks" in said and "In all, state was lost" in said
    assert len(said.splitlines()) < 8


def test_a_rank_that_has_lost_state_speaks_though_no_other_sees_its_files(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(telling, "_PATIENCE", 0)
    monkeypatch.setattr(RankStore, "recent_verdict", lambda *_: None)  # as NFS's cache may
    lossy = RankVerdict(2, save=SAVE, lost=[("optimizer", "optimizer")])
    tell(tmp_path, 2, {1: lossy, 0: RankVerdict(2, save=SAVE)})
    said = capsys.readouterr().err
    assert "Lost on rank 1: optimizer" in said and "on only 1 of 2 ranks" in said
    assert "all state came back on" not in said


@pytest.mark.parametrize("name", ["saves.jsonl", "verdicts.jsonl", "cost.json"])
def test_a_record_of_a_later_format_is_refused(tmp_path, name):
    run(tmp_path, until=4)
    path = tmp_path / "record" / name
    path.write_text(json.dumps(json.loads(path.read_text().splitlines()[0]) | {"format": 9}))
    with pytest.raises(ValueError, match="upgrade it"):
        Life(tmp_path / "record")
