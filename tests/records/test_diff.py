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
from trainmem.state.checksums import checksum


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
    assert ("these will not continue alike" in str(result)) == (carrier not in ("weights", "other"))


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
    compared(tmp_path, lambda c: c.update({"<b>": 1}))
    done = CliRunner().invoke(app, ["diff", "a.pt", "b.pt", "--json", "--out", "out"])
    result = json.loads(done.stdout)
    assert (done.exit_code, result["equal"], result["differences"][0]["path"]) == (1, False, "<b>")
    assert "<b>" not in (tmp_path / "out/report.html").read_text()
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("rows", [3, 300])
def test_checksums_see_one_bit_and_a_reordering(dtype, rows):
    values = (torch.randn(rows * 256 + 1) * 100).to(dtype)[1:].view(rows, 256)
    assert checksum(values) == checksum(values.clone()) == checksum(values.T.contiguous().T)
    assert checksum(values) != checksum(values.flip(0))
    for position in (0, values.nbytes // 2, -1):
        changed = values.clone()
        changed.view(-1).view(torch.uint8)[position] ^= 1
        assert checksum(changed) != checksum(values)
