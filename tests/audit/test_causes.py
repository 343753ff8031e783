"""Planted faults: the audit must name each, and nothing else."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from audit.launchers import causes

import trainmem as tm

RESUMABLE = Path(__file__).parents[2] / "examples" / "scripts" / "resumable.py"


@pytest.mark.parametrize(
    ("script", "fault", "first_step", "expected"),
    [
        ("trainer_class.py", "none", None, {}),
        ("trainer_class.py", "workers", None, {}),
        ("trainer_class.py", "workers+torch", 6, {"torch.default_generator": "rng"}),
        ("trainer_class.py", "numpy", 6, {"numpy.random": "rng"}),
        ("trainer_class.py", "opt", 6, {"trainer.opt.state": "optimizer"}),
        ("trainer_class.py", "twin", 6, {"trainer.twin": "average"}),
        ("trainer_class.py", "seen", 6, {"trainer.seen": "schedule"}),
        ("trainer_class.py", "early", 11, {"trainer.decay": "schedule"}),
        ("trainer_class.py", "epoch", 21, {"epoch": "other"}),
        ("trainer_class.py", "frozen", 6, {"trainer.net.0.bias.requires_grad": "wiring"}),
        ("trainer_class.py", "mode", 6, {"trainer.net.training": "other"}),
        ("flat.py", "none", None, {}),
        ("flat.py", "prefetch", 9, {"X, Y": "data", "torch.default_generator": "rng"}),
        ("flat.py", "mode", 9, {"model.training": "other"}),
        ("flat.py", "tie", 9, {"model.head.weight.tied_to": "wiring"}),
        ("stepwise.py", "none", None, {}),
        ("stepwise.py", "slow", 14, {"optimizer.slow": "optimizer"}),
        ("stepwise.py", "scaler", 11, {"scaler": "scaler"}),
        ("stepwise.py", "smooth", 11, {"smooth": "average"}),
        ("stepwise.py", "step", 11, {"step": "schedule"}),
        ("stepwise.py", "position+workers", 11, {"batches.loader": "data"}),
        ("adversarial.py", "none", None, {}),
        ("adversarial.py", "flips", 12, {"flips": "rng"}),
        ("adversarial.py", "judge_opt", 12, {"parts['judge_opt'].state": "optimizer"}),
        ("adversarial.py", "restart+shuffle", 12, {"loader": "data"}),
        ("busy.py", "none", None, {}),
        ("busy.py", "n", 10, {"smoothed.n": "average"}),
        ("busy.py", "warmed", 10, {"state['warmed']": "schedule"}),
        ("busy.py", "hidden", 10, {"hidden": "data"}),
        ("busy.py", "centre", 10, {"model.centre": "buffers"}),
        ("busy.py", "plateau", 13, {"plateau": "schedule"}),
        ("busy.py", "restart+workers", 10, {"loader": "data"}),
        ("sharp.py", "none", None, {}),
        ("sharp.py", "within", None, {}),
        ("sharp.py", "within+base", 7, {}),
        ("sharp.py", "base", 7, {"optimizer.base.state": "optimizer"}),
        ("sharp.py", "count", 8, {"optimizer.count": "optimizer"}),
        ("sharp.py", "slow", 8, {"optimizer.state": "optimizer"}),
        ("agent.py", "target", 11, {"target": "other"}),
        ("agent.py", "heat", 11, {"for_heat.state": "optimizer"}),
        ("agent.py", "head", 11, {"memory.head": "data"}),
        ("agent.py", "wind", 11, {"world.wind": "rng"}),
        ("agent.py", "count", 11, {"centred.count": "other"}),
        ("rounding.py", "half", 11, {"optimizer.state": "optimizer"}),
        ("rounding.py", "buffers", 11, {"model.norm": "buffers"}),
        ("packed.py", "zeroed", 4, {"optimizer.state": "optimizer"}),
        ("packed.py", "lost", 4, {"optimizer.state": "optimizer"}),
        ("bare.py", "none", None, {}),
        ("bare.py", "offset", 5, {"offset": "weights"}),
        ("bare.py", "history", 5, {"optimizer.state": "optimizer"}),
        ("bare.py", "rng", 5, {"rng": "rng"}),
    ],
)
def test_scripts_in_other_styles(audit, script, fault, first_step, expected):
    result = audit(script, fault)
    assert result.verdict == ("diverged" if first_step else "exact")
    assert (result.first_step, causes(result)) == (first_step, expected)
    assert result.restored == ("no" if first_step else "yes")
    clean_runs = 4 if script == "stepwise.py" else 3  # it numbers its saves
    assert result.runs <= (11 if "data" in expected.values() else 8 if expected else clean_runs)


def test_a_change_after_the_load_is_not_blamed_on_the_save(audit):
    (culprit,) = audit("pickled.py").culprits
    assert (culprit.path, culprit.stage) == ("source.position", "not loaded")


def test_a_librarys_state_is_put_back_without_the_place_of_the_resume(audit):
    assert list(causes(audit("in_a_library.py"))) == ["compression.iter"]


def test_three_faults_at_once(audit):
    result = audit("trainer_class.py", "numpy+opt+seen")
    assert sorted(causes(result).values()) == ["optimizer", "rng", "schedule"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "fault", "carriers"),
    [
        ("with_lightning.py", "none", []),
        ("with_lightning.py", "optimizer", ["optimizer"]),
        ("with_lightning.py", "dropout", ["rng"]),
        ("with_lightning.py", "shuffle", ["rng"]),
        ("with_lightning.py", "mid-epoch", ["data"]),
        ("with_accelerate.py", "none", []),
        ("with_accelerate.py", "average", ["average"]),
        ("with_trainer.py", "none", []),
        ("with_trainer.py", "rng", ["rng"]),
        ("with_trainer.py", "data", ["data"]),
    ],
)
def test_frameworks(audit, script, fault, carriers):
    result = audit(script, fault, own_servers=True)
    assert result.verdict == ("diverged" if carriers else "exact")
    assert list(causes(result).values()) == carriers
    assert result.runs <= (11 if "data" in carriers else 8 if carriers else 4)


@pytest.mark.parametrize("every", ["7", "10"], ids=["mid-epoch", "last batch"])
def test_our_own_save_and_restore_is_exact(audit, every):
    result = audit(RESUMABLE, words=["--every", every], thorough=True)
    assert (result.verdict, result.saved_after) == ("exact", int(every))
    assert len(result.checked) == 2
    assert not result.without_effect


def test_damage_is_what_unwatched_runs_show(audit, tmp_path):
    script = Path(__file__).parent / "scripts" / "trainer_class.py"
    trainer = runpy.run_path(str(script))["Trainer"]
    whole = trainer(tmp_path, set())
    after_step, batches = [], []
    whole.opt.register_step_post_hook(
        lambda *_: after_step.append(torch.nn.utils.parameters_to_vector(whole.net.parameters()))
    )
    whole.net.register_forward_pre_hook(
        lambda net, x: batches.append(x[0]) if net.training else None
    )
    save = whole.save
    whole.save = lambda epoch: epoch or save(epoch)
    whole.fit()
    cut = trainer(tmp_path, {"opt"})
    cut.load()
    cut.fit()
    with torch.no_grad():
        gap = (after_step[-1] - torch.nn.utils.parameters_to_vector(cut.net.parameters())).norm()
        p, q = (each.net.eval()(batches[5]).softmax(1) for each in (whole, cut))
        one = torch.stack(after_step[5:10]).diff(dim=0).norm(dim=1).quantile(0.5)

    damage = audit(script, "opt").to_dict()["damage"]
    assert damage["weights"] == pytest.approx(float(gap), rel=1e-5)
    assert damage["predictions"] == pytest.approx(float((p - q).abs().sum(1).mean() / 2), rel=1e-4)
    assert damage["in_updates"] == pytest.approx(float(gap / one), rel=1e-4)


def test_aligns_on_the_save_that_is_read(audit):
    result = audit("trainer_class.py", "best")
    assert (result.verdict, result.files, result.saved_after) == ("exact", ["last.pt"], 10)


def test_from_an_existing_checkpoint(audit, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", "--out", str(tmp_path / "job")])
    monkeypatch.setattr(tm, "save_state", _only_once(tm.save_state), raising=False)
    runpy.run_path(str(RESUMABLE))
    checkpoint = tmp_path / "job" / "state.safetensors"
    before = checkpoint.read_bytes()
    result = audit(RESUMABLE, start_from=checkpoint, steps=4)
    assert (result.verdict, result.saved_after, result.compared) == ("exact", 14, 4)
    assert checkpoint.read_bytes() == before
    assert "a fault that every load repeats" in " ".join(result.notes)


def _only_once(save):
    return lambda path, *rest, **named: path.exists() or save(path, *rest, **named)


@pytest.mark.parametrize(
    ("fault", "when", "first_step", "expected"),
    [
        ("draws", "save", 6, {"torch.default_generator": "rng"}),
        ("twice", "second resume", 11, {"trainer.seen": "schedule"}),
    ],
)
def test_thorough(audit, fault, when, first_step, expected):
    assert audit("trainer_class.py", fault).verdict == "exact"
    result = audit("trainer_class.py", fault, thorough=True)
    assert (result.verdict, result.when, result.first_step) == ("diverged", when, first_step)
    assert causes(result) == expected


def test_thorough_does_not_blame_evaluation(audit):
    result = audit("flat.py", "none", thorough=True)
    assert (result.verdict, len(result.checked)) == ("exact", 2)


def test_a_resume_that_reads_nothing_is_never_exact(audit):
    with pytest.raises(tm.InputError, match="without reading a checkpoint"):
        audit("flat.py", "none", resume=())


def test_no_checkpoint_late_enough(audit):
    with pytest.raises(tm.InputError, match="last follows update 16"):
        audit("flat.py", "none", after=20)
    with pytest.raises(tm.InputError, match="no update after its checkpoint at update 20"):
        audit("trainer_class.py", "none", after=20)


def test_a_checkpoint_in_the_working_folder_stays(audit, tmp_path):
    names = {"flat.py": "ckpt.pt", "trainer_class.py": "last.pt", "adversarial.py": "gan.pkl"}
    for script, name in names.items():  # in one folder, so that they start warm
        (tmp_path / name).write_bytes(b"a week of training")
        with pytest.raises(tm.InputError, match="--cwd"):
            audit(script, "none", out=".")
        assert audit(script, "none", out=".", cwd="{dir}").verdict == "exact"
    kept = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert kept == dict.fromkeys(names.values(), b"a week of training")
