"""`trainmem measure`, on scripts that know nothing of it."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import trainmem as tm

SCRIPTS = Path(__file__).parent / "scripts"
LOOP = SCRIPTS / "loop.py"


def line_of(text):
    return 1 + next(n for n, line in enumerate(LOOP.read_text().splitlines()) if text in line)


def test_an_unseeded_script_is_measured_until_it_is_settled(measure, tmp_path):
    status, result = measure("backflow --at 3 --updates 9 --out run", LOOP, "unseeded", "save")
    assert (status, result["capture"]["faithful"], result["hidden_memory"]) == (0, "yes", "yes")
    assert "second run" in result["capture"]["reason"]
    assert {row["n"] for row in result["summary"]} <= {8, 16, 32, 64, 128}
    assert tm.load("run").to_dict()["findings"] == result["findings"]
    assert [path.name for path in tmp_path.iterdir()] == ["run"]  # and none of its checkpoints


def test_feedback_gives_no_finding_and_names_both_lines(measure):
    status, result = measure("impact --at 3 --updates 6 --out run", LOOP, "feedback")
    assert (status, result["capture"]["faithful"], result["summary"]) == (1, "no", [])
    (finding,) = result["findings"]
    for text in ("weight * loss", "weight = 1 / loss"):
        assert f"loop.py:{line_of(text)}" in finding["detail"]
    assert str(tm.load("run")).startswith("Is the replay the script's own step? No")


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ("inpact --at 1", "did you mean 'impact'"),
        ("impact --at -1", "at must be a whole number"),
        ("impact --at 1 --updates 2", "at least 3"),
        ("impact --at 1 --updates 1000000", "At most 50,000"),
        ("impact --at 1 --budget 0", "budget"),
        ("impact --at 1,x", "several as in 20,500,2000"),
        ("what-if --at 1", "needs a change"),
        ("what-if --at 1 --try lr*", "followed by one number"),
        ("backflow --at 1 --try lr*2", "goes with what-if or impact"),
        ("impact --at 1 --by slot", "goes with attribute or memory-curve"),
        ("attribute --at 1 --by row", "layer"),
        ("impact --at 0 --from summary.csv", "has to read it there"),
        ("impact --at 1 --out .", "already holds a summary.csv"),
    ],
)
def test_a_bad_request_is_refused_before_any_run(measure, tmp_path, asked, message):
    (tmp_path / "summary.csv").write_text("mine")
    status, error = measure(asked, "absent.py")
    assert status == 2 and message in error and "run 1" not in error


@pytest.mark.slow
def test_a_file_of_the_users_is_never_overwritten(measure, tmp_path):
    (tmp_path / "saves").mkdir()
    (tmp_path / "saves" / "5.pt").write_text("mine")
    status, error = measure("impact --at 3 --repeats 1", LOOP, "save")
    assert status == 2 and "before it could overwrite" in error
    assert [path.read_text() for path in (tmp_path / "saves").iterdir()] == ["mine"]


@pytest.mark.slow
def test_a_short_resume_is_measured_from_its_checkpoint(measure):
    model = torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.Tanh(), torch.nn.Linear(16, 3))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(6)).sum().backward()
    optimizer.step()
    torch.save([model.state_dict(), optimizer.state_dict()], "start.pt")
    status, result = measure("impact --at 0 --repeats 2", LOOP, "resume", "short")
    assert (status, result["capture"]["at"], result["capture"]["updates"]) == (0, 0, 9)
    assert "moments zeroed" in {row["change"] for row in result["verdicts"]}
    status, error = measure("impact --at 10", LOOP, "short")
    assert status == 2 and "made 12 updates, which is too few" in error


@pytest.mark.slow
def test_a_script_that_never_repeats_is_judged_by_its_source(measure):
    asked = "order-cost --at 2 --updates 6 --repeats 2"
    assert measure(asked, LOOP, "clock", "feedback")[0] == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrapper", "question"), [("ddp", "memory-curve"), ("fsdp", "attribute"), ("fsdp", "what-if")]
)
def test_two_ranks_give_the_figures_of_one_process(measure, wrapper, question):
    asked = f"{question} --at 4 --updates 4 --repeats 1"
    asked += " --try lr*2 --try clip=0.01" if question == "what-if" else ""
    (_, alone), (status, together) = measure(asked, LOOP), measure(asked, LOOP, wrapper, ranks=2)
    assert (status, together["capture"]["ranks"]) == (0, 2), together
    means = [[row["mean"] or 0 for row in result["summary"]] for result in (alone, together)]
    np.testing.assert_allclose(*means, rtol=0.02, atol=1e-5)


@pytest.mark.slow
def test_one_ranks_fault_ends_all_ranks(measure):
    status, result = measure("backflow --at 2 --updates 6", LOOP, "ddp", "feedback", ranks=2)
    assert (status, result["capture"]["faithful"]) == (1, "no")
    status, error = measure("backflow --at 2 --updates 6", LOOP, "ddp", "crash", ranks=2)
    assert status == 2 and "Rank 1 was the first" in error and "the data is gone" in error


@pytest.mark.slow
@pytest.mark.parametrize("words", [["trainer"], ["lightning"], ["lightning", "2"]], ids=" ".join)
def test_a_frameworks_step_is_faithful(measure, words):
    status, result = measure(
        "what-if --at 3 --try lr*0.01 --repeats 1", SCRIPTS / "frameworks.py", *words
    )
    assert status == 0, result
    assert result["capture"]["outputs"] == "logits" and "bit for bit" in result["capture"]["reason"]
    # Under DDP, a validation that returns no loss keeps it inside the wrapper's call.
    assert result["capture"]["probe_from"] == ("updates" if "2" in words else "evaluation")
    assert result["horizon"]["is_end"]
    assert result["horizon"]["updates"] >= 68 and result["verdicts"][0]["final"] > 0
    assert not any("placebo" in caution for caution in result["cautions"])


def test_leaving_an_update_out_equals_the_scripts_own_skip(measure, shared):
    script = shared / "cases" / "spike" / "train.py"
    status, result = measure("spike --at 100 --updates 40 --out run", script, "--case", "decoy")
    assert (status, [each["update"] for each in result["culprits"]]) == (0, [110])
    own = runpy.run_path(script)["train"]("decoy", [110])
    course = tm.load("run").frame.query("branch == 'skip' and update > 110")
    assert course["loss"].tolist() == [own[update] for update in range(111, 141)]


@pytest.mark.slow
def test_sorted_shards_get_a_buffer_that_cures_the_script_itself(measure, monkeypatch):
    def final(buffer):
        monkeypatch.setattr("sys.argv", ["shards.py", str(buffer)])
        return runpy.run_path(str(SCRIPTS / "shards.py"))["final"]

    asked = "order-cost --at 0 --margin 0.1 --repeats 4"
    status, result = measure(asked, SCRIPTS / "shards.py", 1)
    assert (status, result["verdicts"][0]["effect"]) == (0, "harmful")
    assert [row["last"] for row in result["regimes"]] == pytest.approx([40, 80, 120], abs=1)
    assert final(result["buffer"]) - final(960) < 0.1 < final(1) - final(960)
    _, result = measure(asked, SCRIPTS / "shards.py", 960)
    assert (result["verdicts"][0]["effect"], len(result["regimes"])) == ("harmless", 1)


@pytest.mark.slow
def test_two_ranks_make_one_batch_of_independent_rows(measure):
    status, result = measure("order-cost --at 0 --updates 16 --repeats 2", LOOP, "ddp", ranks=2)
    assert (status, len(result["regimes"]), result["batch"]) == (0, 1, 32)
    assert result["effective_batch"] > 16
