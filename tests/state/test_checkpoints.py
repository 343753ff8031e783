import argparse
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import weakref
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from typer.testing import CliRunner

import trainmem as tm
from trainmem.cli import app
from trainmem.state.checkpoints import distributed
from trainmem.state.checkpoints.formats import is_checkpoint
from trainmem.state.checkpoints.names import match_names
from trainmem.state.checkpoints.reader import read_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def weights(value):
    return {"w": torch.full((3,), float(value))}


def with_file(write):
    def writer(value, path):
        with path.open("wb") as file:
            write(value, file)

    return writer


WRITERS = {
    "last.pth.tar": torch.save,
    "no suffix": save_file,
    "OLD.BIN": lambda value, path: torch.save(value, path, _use_new_zipfile_serialization=False),
    "arrays.npz": lambda value, path: np.savez(path, w=value["w"].numpy()),
    "plain.pkl": with_file(pickle.dump),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_is_known_by_its_bytes(tmp_path, name):
    WRITERS[name](weights(2), tmp_path / name)
    read = read_checkpoint(tmp_path / name, allow_pickle=name == "plain.pkl")
    assert is_checkpoint(tmp_path / name) and read.content["w"].tolist() == [2] * 3
    assert bool(read_checkpoint(tmp_path / name).unread) == (name == "plain.pkl")


def test_telling_a_checkpoint_needs_no_torch(tmp_path):
    (tmp_path / "log.pt").write_text("loss 0.1")
    assert not any(map(is_checkpoint, (tmp_path / "log.pt", tmp_path / "gone", tmp_path)))
    code = "import sys, trainmem.state.checkpoints.formats; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_arrays_of_numpy_1_and_the_users_safe_globals(tmp_path):
    torch.save({"rng": np.arange(3), "best": np.float64(2)}, buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as new, zipfile.ZipFile(tmp_path / "old", "w") as old:
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"numpy._core.", b"numpy.core."))
    with torch.serialization.safe_globals([np.ndarray]):
        before = set(torch.serialization.get_safe_globals())
        content = read_checkpoint(tmp_path / "old").content
        assert set(torch.serialization.get_safe_globals()) == before
    assert (content["rng"].tolist(), content["best"]) == ([0, 1, 2], 2)


def in_linked_folder(folder, value):
    (outside := folder.with_suffix(".outside")).mkdir()
    save_file(weights(value), outside / "model.safetensors")
    (folder / "unet").symlink_to(outside)
    (outside / "back").symlink_to(folder)


def in_both_formats(folder, value):
    torch.save(weights(value), folder / "pytorch_model.bin")
    save_file(weights(0), folder / "model.safetensors")


def in_a_repeated_shard(folder, value):
    save_file(weights(value), folder / "model-1-of-2.safetensors")
    save_file(weights(0), folder / "model-2-of-2.safetensors")


@pytest.mark.parametrize(
    "write",
    [
        in_linked_folder,
        in_both_formats,
        in_a_repeated_shard,
        lambda to, n: torch.save({"seed": n}, to / "random_states_0.pkl"),
        lambda to, n: (to / "adapter_config.json").write_text(json.dumps({"alpha": n})),
        lambda to, n: (to / "config.yaml").write_text(f"lr: {n}"),
        lambda to, n: torch.save(argparse.Namespace(lr=n), to / "training_args.bin"),
        lambda to, n: n and (to / "vocabulary.txt").touch(),
        lambda to, n: torch.save({"a.b": n, "a": {"b": 0}}, to / "clash.pt"),
    ],
)
def test_every_file_of_a_folder_counts(tmp_path, write):
    for name, value in {"a": 0, "same": 0, "other": 1}.items():
        (tmp_path / name).mkdir()
        torch.save(weights(0), tmp_path / name / "optimizer.bin")
        write(tmp_path / name, value)
    assert tm.diff(tmp_path / "a", tmp_path / "same").equal
    assert len(tm.diff(tmp_path / "a", tmp_path / "other").differences) == 1


def test_shards_read_as_one_model_and_a_missing_one_is_reported(tmp_path):
    shards = {name: f"model-0000{n}-of-00002.safetensors" for n, name in enumerate("uv", 1)}
    for name in "ab":
        (tmp_path / name).mkdir()
    for name, file in shards.items():
        save_file({name: torch.ones(1)}, tmp_path / "a" / file)
    (tmp_path / "a/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    torch.save(dict.fromkeys("uv", torch.ones(1)), tmp_path / "b/pytorch_model.bin")
    assert tm.diff(tmp_path / "a", tmp_path / "b").equal
    (tmp_path / "a" / shards["v"]).unlink()
    result = tm.diff(tmp_path / "a", tmp_path / "a")
    assert not result.equal and shards["v"] in result.notes[0]


@pytest.mark.parametrize("kept", [0, 200])
def test_a_damaged_file_never_counts_as_equal(tmp_path, kept):
    for name in ("whole", "cut"):
        (tmp_path / name).mkdir()
        for file in ("model.pt", "optimizer.pt"):
            torch.save(weights(0), tmp_path / name / file)
    os.truncate(tmp_path / "cut/optimizer.pt", kept)
    assert list(read_checkpoint(tmp_path / "cut").unread) == ["optimizer.pt"]
    for other in ("whole", "cut"):
        done = CliRunner().invoke(app, ["diff", str(tmp_path / "cut"), str(tmp_path / other)])
        assert (done.exit_code, "Cannot tell: optimizer.pt" in done.stdout) == (2, True)


def test_names_match_across_wrappers_unless_that_is_ambiguous():
    ours = ["a.w", "b.lora.w", "c.w", "c.module.w", "d.w", "my_module.w"]
    theirs = ["module.a._orig_mod.w", "b.lora.default.w", "c._orig_mod.w", "d.w", "module.d.w", "w"]
    assert match_names(ours, theirs) == {ours[0]: theirs[0], ours[1]: theirs[1], "d.w": "d.w"}


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("where", ["metadata", "item"])
def test_a_distributed_checkpoint_runs_no_code(tmp_path, where):
    folder, trap = tmp_path / "saved", MakesAFolder(tmp_path / "ran")
    metadata = dcp.save({**weights(1), "x": trap if where == "item" else 1}, checkpoint_id=folder)
    if where == "metadata":
        metadata.storage_meta = trap
        (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(tm.InputError, match=r"mkdir.*--allow-pickle"):
        tm.diff(folder, folder)
    assert not (tmp_path / "ran").exists()


def test_a_distributed_checkpoint_is_read_one_tensor_at_a_time(tmp_path, monkeypatch):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "rng": (1, (2, 3))}
    dcp.save(state, checkpoint_id=tmp_path / "saved")
    torch.save(state, tmp_path / "plain")
    made, held, assembled = [], [], distributed._Folder._assembled

    def watched(*arguments):
        made.append(weakref.ref(t := assembled(*arguments)))
        held.append(sum(each() is not None for each in made))
        return t

    monkeypatch.setattr(distributed._Folder, "_assembled", watched)
    assert tm.diff(tmp_path / "saved", tmp_path / "plain").equal
    assert held == [1] * 8


@pytest.mark.parametrize("lost", [".metadata", "__0_0.distcp"])
def test_an_unfinished_distributed_checkpoint_is_refused(tmp_path, lost):
    dcp.save(weights(1), checkpoint_id=tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=lambda *_: [lost])
    with pytest.raises(tm.InputError, match=lost):
        tm.diff(tmp_path / "b", tmp_path / "b")
