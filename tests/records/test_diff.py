import argparse
import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from typer.testing import CliRunner

import trainmem as tm
from trainmem.cli import app


def checkpoint():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    model(torch.randn(5, 3)).pow(3).sum().backward()
    optimizer.step()
    return {
        "generator": model.state_dict(),
        "a": optimizer.state_dict(),
        "b": scheduler.state_dict(),
        "ema": {name: p.detach().clone() for name, p in model.named_parameters()},
        "numpy_rng": np.random.RandomState(0).get_state(),
        "scaler": None,
        "epoch": 1,
    }


def compared(tmp_path, change, **options):
    torch.save(checkpoint(), tmp_path / "a.pt")
    other = checkpoint()
    change(other)
    torch.save(other, tmp_path / "b.pt")
    return tm.diff(tmp_path / "a.pt", tmp_path / "b.pt", **options)


def test_equal_files_and_what_neither_holds(tmp_path):
    result = compared(tmp_path, lambda c: None)
    assert (result.equal, result.absent) == (True, ["gradients", "scaler", "data"])


@pytest.mark.parametrize(
    ("change", "carrier", "path"),
    [
        (lambda c: c["generator"]["0.bias"].add_(1), "weights", "generator.0.bias"),
        (lambda c: c["generator"].pop("1.running_var"), "buffers", "generator.1.running_var"),
        (lambda c: c["a"]["state"][0]["exp_avg"].zero_(), "optimizer", "a.state[0].exp_avg"),
        (lambda c: c["a"]["param_groups"][0].update(lr=1), "schedule", "a.param_groups[0].lr"),
        (lambda c: c["b"].update(last_epoch=9), "schedule", "b.last_epoch"),
        (lambda c: c["ema"]["0.bias"].fill_(torch.nan), "average", "ema.0.bias"),
        (lambda c: c["numpy_rng"][1].fill(1), "rng", "numpy_rng"),
        (lambda c: c.update(epoch=2), "other", "epoch"),
    ],
)
def test_each_difference_has_its_carrier(tmp_path, change, carrier, path):
    result = compared(tmp_path, change)
    assert [(d.carrier, d.path) for d in result.differences] == [(carrier, path)]
    assert ("these will not continue alike" in str(result)) == (
        carrier not in ("weights", "rng", "other")
    )


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "state_dict.net."])
@pytest.mark.parametrize("shift", [0, 1])
def test_weights_are_compared_across_a_prefix(tmp_path, prefix, shift):
    weights = checkpoint()["generator"]
    save_file(weights, tmp_path / "a")
    weights["0.bias"] += shift
    torch.save({prefix + name: value for name, value in weights.items()}, tmp_path / "b.pt")
    result = tm.diff(tmp_path / "a", tmp_path / "b.pt")
    assert result.carriers[0]["distance"] == pytest.approx(2 * shift)
    assert [d.carrier for d in result.differences] == ["weights"] * shift + ["other"]
    assert ("The weights are equal" in str(result)) == (not shift) and prefix in str(result)


def test_weights_with_no_name_in_common_are_not_called_different(tmp_path):
    save_file({"kernel": torch.ones(2)}, tmp_path / "a")
    save_file({"weight": torch.ones(2)}, tmp_path / "b")
    result = tm.diff(tmp_path / "a", tmp_path / "b")
    assert not result.equal and "were not compared" in str(result)


def test_size_across_chunks(tmp_path):
    a, b = torch.randn(2, 2_500_000)
    save_file({"w": a.clone(), "v": torch.zeros(1)}, tmp_path / "a")
    save_file({"w": b.clone(), "v": torch.full((1,), 500.0)}, tmp_path / "b")
    expected = np.linalg.norm(np.append(a.double().numpy() - b.double().numpy(), 500))
    assert tm.diff(tmp_path / "a", tmp_path / "b").carriers[0]["distance"] == pytest.approx(
        expected
    )


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickle_runs_only_when_allowed(tmp_path):
    def change(contents):
        contents["extra"] = MakesAFolder(tmp_path / "ran")

    with pytest.raises(tm.InputError, match=r"mkdir.*--allow-pickle"):
        compared(tmp_path, change)
    assert not (tmp_path / "ran").exists()
    assert not compared(tmp_path, change, allow_pickle=True).equal
    assert (tmp_path / "ran").exists()


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    compared(tmp_path, lambda c: c.update({"extra": "<b>"}))
    done = CliRunner().invoke(app, ["diff", "a.pt", "b.pt", "--json", "--out", "out"])
    result = json.loads(done.stdout)
    assert (done.exit_code, result["equal"]) == (1, False)
    assert result["differences"][0]["path"] == "extra"
    page = (tmp_path / "out/report.html").read_text()
    assert "<text-" not in page and "&lt;text-" in page
    assert CliRunner().invoke(app, ["diff", "a.pt", "a.pt"]).exit_code == 0
    (tmp_path / "cut").write_bytes((tmp_path / "a.pt").read_bytes()[:900])
    (tmp_path / "text").write_text("hello")
    (tmp_path / "empty").mkdir()
    (tmp_path / "z.npy").write_bytes(b"\x93NUMPY")
    bad = {
        "cut": "truncated",
        "text": "not a torch",
        "empty": "no checkpoint",
        "z.npy": "cannot be read",
        "gone": "nothing at",
    }
    for name, message in bad.items():
        done = CliRunner().invoke(app, ["diff", "a.pt", name])
        assert (done.exit_code, message in done.stderr) == (2, True), done.stderr


def diff_of(folder, a, b, **options):
    torch.save(a, folder / "a")
    torch.save(b, folder / "b")
    return tm.diff(folder / "a", folder / "b", **options)


def test_kinds_and_the_tolerance(tmp_path):
    one = torch.ones(4)
    a = {"value": one, "dtype": one, "shape": one, "absent": one, "meta": one.to("meta")}
    b = {"value": one + 1e-4, "dtype": one.half(), "shape": one[:2], "meta": one.to("meta")}
    assert all(d.kind == d.path for d in diff_of(tmp_path, a, b).differences)
    assert [len(diff_of(tmp_path, a, b, tolerance=t).differences) for t in (1e-5, 1e-3)] == [4, 3]
    diff_of(tmp_path, {"w": one}, {"w": one + 1e-4})
    for tolerance, status, words in (("1e-3", 0, "within"), ("0", 1, "No"), ("-1", 2, "from 0")):
        files = [str(tmp_path / name) for name in "ab"]
        done = CliRunner().invoke(app, ["diff", *files, "--tolerance", tolerance])
        assert (done.exit_code, words in done.output) == (status, True)


def test_one_compiled_submodule_is_still_the_same_weight(tmp_path):
    a = {"body.w": torch.ones(2), "head.w": torch.ones(2)}
    result = diff_of(tmp_path, a, {"body._orig_mod.w": torch.zeros(2), "head.w": torch.ones(2)})
    assert [(d.carrier, d.kind) for d in result.differences] == [
        ("weights", "value"),
        ("other", "value"),
    ]


def test_a_scripts_own_last_epoch_is_no_scheduler(tmp_path):
    a, b = ({"model": {"w": torch.full((2,), n)}, "last_epoch": 3} for n in (0.0, 1.0))
    assert [d.carrier for d in diff_of(tmp_path, a, b).differences] == ["weights"]


def test_omegaconf_values_are_compared_unresolved(tmp_path):
    from omegaconf import OmegaConf

    create = OmegaConf.create

    def saved(folder):
        config = create({"seed": "???", "out": ["${hydra:" + folder + "}"]})
        return {"cfg": config, "all": [config.out], "args": argparse.Namespace(config=config)}

    assert diff_of(tmp_path, saved("a"), saved("a"), allow_pickle=True).equal
    result = diff_of(tmp_path, saved("a"), saved("b"), allow_pickle=True)
    assert [d.path for d in result.differences] == ["cfg.out", "all", "args"]
    assert len(diff_of(tmp_path, saved("a"), {}, allow_pickle=True).differences) == 4


def test_a_folders_name_does_not_change_why_a_file_is_unread(tmp_path):
    for name in ("pickle-a", "pickle-b"):
        (tmp_path / name).mkdir()
        torch.save(checkpoint(), tmp_path / name / "last.pt")
        (tmp_path / name / "log.txt").write_text(name)
    (note,) = tm.diff(tmp_path / "pickle-a", tmp_path / "pickle-b").notes
    assert note.endswith("Its format is not one that diff reads.")


@pytest.mark.parametrize("content", [b"", bytes(100)], ids=["empty", "zeros"])
@pytest.mark.parametrize("name", ["pytorch_model.bin", "optimizer.bin", "random_states_0.pkl"])
def test_a_file_that_was_written_on_neither_side_is_unread(tmp_path, name, content):
    for side in "ab":
        (tmp_path / side).mkdir()
        torch.save(checkpoint(), tmp_path / side / "last.pt")
        (tmp_path / side / name).write_bytes(content)
        (tmp_path / side / "tokens.bin").write_bytes(bytes(100) + b"raw")
        (tmp_path / side / "done").touch()
    result = tm.diff(tmp_path / "a", tmp_path / "b")
    assert [(d.path, d.kind) for d in result.differences] == [(name, "unread")]
    assert result.finding.answer.startswith("Cannot tell")


def test_the_rows_shown_include_every_carrier(tmp_path):
    for cursor in (0, 1):
        weights = {f"layer{index}": torch.full((2,), float(cursor)) for index in range(20)}
        torch.save({"model": weights, "data": {"cursor": cursor}}, tmp_path / f"{cursor}.pt")
    text = str(tm.diff(tmp_path / "0.pt", tmp_path / "1.pt"))
    assert "data.cursor" in text and text.count("model.layer") == 7
    assert "8 of 21 differences" in text


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("distributed", [False, True])
def test_weights_may_lie_beside_the_rest_of_the_state(tmp_path, distributed):
    import torch.distributed.checkpoint as dcp

    carriers = {
        "output.weight": "weights",
        "position_embeddings.weight": "weights",
        "layers.0.avg_gate": "weights",
        "cls_token": "weights",
        "norm.running_mean": "buffers",
        "ema.output.weight": "average",
        "rng_state": "rng",
    }
    for name, fill in (("a", 0.0), ("b", 1.0)):
        state = {key: torch.full((2,), fill) for key in carriers}
        state["rng_state"] = state["rng_state"].byte()
        state |= {"loss": torch.tensor(fill), "train_state": {"step": 4}}
        state["optimizer"] = {"state.output.weight.exp_avg": torch.full((2,), fill)}
        if distributed:
            dcp.save(state, checkpoint_id=tmp_path / name)
        else:
            torch.save(state, tmp_path / name)
    differences = tm.diff(tmp_path / "a", tmp_path / "b").differences
    others = {"loss": "other", "optimizer.state.output.weight.exp_avg": "optimizer"}
    assert {entry.path: entry.carrier for entry in differences} == carriers | others


def test_loose_tensors_beside_a_nested_model_are_no_weights(tmp_path):
    for name, fill in (("a", 0.0), ("b", 1.0)):
        loose = {key: torch.full((2,), fill) for key in ("losses", "valid.accuracy")}
        torch.save({"model": {"weight": torch.ones(2)}, **loose}, tmp_path / name)
    differences = tm.diff(tmp_path / "a", tmp_path / "b").differences
    assert [entry.carrier for entry in differences] == ["other", "other"]
