"""`out=`: the same call continues a folder, and any other is refused."""

import errno
from functools import partial

import filelock
import numpy as np
import pytest
import torch
import toys
from torch import nn

import trainmem as tm
from trainmem.measure.runner import counts, journal
from trainmem.measure.runner import engine_choice as choice

build = partial(toys.trained, model=lambda: toys.mlp(nn.Dropout()))


def run(out, source=build, histories=toys.histories, probe=toys.PROBE, **options):
    return tm.backflow(
        source,
        histories,
        probe,
        **{"seeds": 2, "repeats": 10, "out": out, "conditions": "carry", **options},
    )


def counted(limit=None):
    def histories(rng):
        histories.calls += 1
        if histories.calls == limit:
            raise KeyboardInterrupt
        return toys.histories(rng)

    histories.calls = 0
    return histories


@pytest.fixture(scope="module")
def whole():
    return run(None).frame


def test_an_interrupted_run_continues_to_the_same_table(tmp_path, whole):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, histories=counted(limit=20))
    with pytest.raises(tm.InputError, match="unfinished"):
        tm.load(tmp_path)
    histories = counted()
    assert run(tmp_path, histories=histories).frame.equals(whole)
    assert histories.calls <= 4 and tm.load(tmp_path).frame.equals(whole)


def test_a_full_disk_loses_only_the_block_being_written(tmp_path, whole, monkeypatch):
    writes = iter(range(3))

    def filling(descriptor):
        if next(writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("os.fsync", filling)
        run(tmp_path)
    assert len(journal.Journal(tmp_path).parts()) == 2
    assert run(tmp_path).frame.equals(whole)


def test_more_seeds_extend_a_run(tmp_path, whole):
    run(tmp_path, seeds=1)
    assert run(tmp_path).frame.equals(whole)


def test_the_recorded_engine_and_threads_are_reused(tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "LEAST_GAIN", 0)
    first = run(tmp_path, toys.trained, seeds=1, repeats=16)
    monkeypatch.setattr(choice, "LEAST_GAIN", 1e9)
    threads, before = set(), torch.get_num_threads()
    torch.set_num_threads(before + 1)
    try:
        second = run(
            tmp_path, lambda s: threads.add(torch.get_num_threads()) or toys.trained(s), repeats=16
        )
    finally:
        torch.set_num_threads(before)
    assert second.manifest["engine"] == first.manifest["engine"] and threads == {before}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"repeats": 11}, "repeats was 10 and is now 11"),
        ({"conditions": "reset"}, "conditions was"),
        ({"seeds": 1}, "seeds can only be added"),
        ({"probe": toys.batches(1)}, "probe was"),
        ({"histories": partial(toys.histories, k=3)}, "histories give other batches"),
        (
            {"source": partial(build, optimizer=toys.adamw)},
            "optimizer was 'SGD' and is now 'AdamW'",
        ),
        ({"source": lambda seed: build(seed + 1)}, "code or data of build changed"),
        ({"source": partial(build, loss=lambda m, b: 2 * toys.loss(m, b))}, "code of loss"),
    ],
)
def test_a_change_is_refused_by_name(tmp_path, whole, change, named):
    run(tmp_path)
    with pytest.raises(tm.InputError, match=named):
        run(tmp_path, **change)
    assert tm.load(tmp_path).frame.equals(whole)


def test_a_build_that_never_repeats_can_still_continue(tmp_path):
    def unrepeatable(seed):
        return build(int(np.random.default_rng().integers(2**31)))

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, unrepeatable, counted(limit=20))
    with pytest.warns(tm.TrainmemWarning, match="another model each time"):
        assert len(toys.values(run(tmp_path, unrepeatable), "delta")) == 20
    assert len({part.facts["model"] for part in journal.Journal(tmp_path).parts()}) == 2


def test_a_second_writer_is_refused(tmp_path):
    with (
        filelock.FileLock(tmp_path / "parts" / "journal.lock"),
        pytest.raises(tm.InputError, match="Another run"),
    ):
        run(tmp_path)


def test_a_damaged_part_is_named_and_redone(tmp_path, whole):
    run(tmp_path)
    part = tmp_path / "parts" / "seed-1-from-0.parquet"
    part.write_bytes(part.read_bytes()[:100])
    with pytest.raises(tm.InputError, match=r"seed-1-from-0\.parquet is damaged"):
        run(tmp_path)
    part.unlink()
    assert run(tmp_path).frame.equals(whole)


@pytest.mark.parametrize(("seed_cost", "wanted"), [(1, "seeds"), (1e6, "repeats")])
def test_a_precision_target_chooses_the_counts_once(tmp_path, monkeypatch, seed_cost, wanted):
    built = []
    source = lambda seed: built.append(seed) or toys.trained(seed)  # noqa: E731
    # The cheapest design depends on timings, which a test must not leave to the machine.
    monkeypatch.setattr(counts, "_costs", lambda parts: (seed_cost, 1))
    result = run(tmp_path, source, seeds=3, repeats=16, precision=0.004)
    design, row = result.manifest["design"], result.summary.iloc[0]
    assert built == design["seeds"] and row.n == len(built)
    assert (len(built) > 3, design["repeats"] > 16) == (wanted == "seeds", wanted == "repeats")
    assert len(toys.values(result, "delta")) == len(built) * design["repeats"]
    assert (row.high - row.low) / 2 < 2 * 0.004
    monkeypatch.setattr(counts, "_costs", lambda parts: (1e6 / seed_cost, 1))
    assert run(tmp_path, source, seeds=3, repeats=16, precision=0.004).frame.equals(result.frame)


def test_a_precision_out_of_reach_is_refused_after_the_pilot():
    with pytest.raises(tm.InputError, match="out of reach"):
        run(None, precision=1e-9)


def test_a_long_measurement_says_its_time_and_memory_first(monkeypatch, capsys):
    run(None, repeats=1)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr("trainmem.measure.runner.driver.LONG_SECONDS", 0)
    run(None, repeats=1)
    notice = capsys.readouterr().err
    assert notice.count("\n") == 1 and " min" in notice and "up to 1 MB on cpu" in notice
