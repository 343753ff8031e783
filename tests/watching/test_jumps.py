"""The report marks each jump of the loss with what changed there."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from watching.jobs import apart, watched

from trainmem.records.log import read_record
from trainmem.watching import budget
from trainmem.watching.life import Life

AT = 101


def train(folder, cause, file="{}.pt"):
    with watched(folder):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 1), nn.BatchNorm1d(1, momentum=0.0))
        optimizer = torch.optim.Adam(model.parameters(), 0.03)
        scaler = torch.amp.GradScaler("cpu", enabled=cause == "none")
        x = torch.randn(50 * 256, 8)
        rows = TensorDataset(x, x.sum(1, True) / 3 + 0.1 * torch.randn(len(x), 1))
        loader = DataLoader(rows, None, sampler=list(torch.arange(len(x)).split(256)))
        for step, (x, y) in enumerate((batch for _ in range(3) for batch in loader), 1):
            if step == AT and cause == "mode":
                model.eval()
            if step == AT and cause == "reset":
                optimizer.state.clear()
            if step == AT and cause in ("rate", "reset"):
                optimizer.param_groups[0]["lr"] = 20.0
            loss = (model(x) - y - 3 * (step == AT and cause == "batch")).square().mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            if step % 40 == 0:
                state = (model.state_dict(), optimizer.state_dict())
                torch.save(state, folder / file.format(step))
        return model, optimizer


@pytest.fixture(autouse=True)
def at_each_update(monkeypatch):
    monkeypatch.setattr(budget, "_LONGEST_STRIDE", 1)


@pytest.mark.parametrize(
    ("cause", "suspect"),
    [
        ("mode", "modules went into eval mode at update 101"),
        ("reset", "the optimizer's count fell from 100 to 1 at update 101"),
        ("rate", "the rate rose from 0.03 to 20 at update 101"),
        ("batch", "the gradient's norm rose"),
    ],
)
def test_a_jump_is_marked_with_what_changed(tmp_path, cause, suspect):
    apart(train, tmp_path, cause)
    life = Life(tmp_path / "record")
    jump = life.to_dict()["jumps"][0]
    assert jump["suspects"][0].startswith(suspect)
    assert jump["suspects"][-1] == "an epoch began at update 101"
    assert jump["command"].startswith(f"trainmem measure spike --from {tmp_path.name}/80.pt --at 1")
    assert "Suspected: " in str(life) and life.sections()[1].title == "Jumps"


def test_a_save_that_was_overwritten_is_not_offered(tmp_path):
    apart(train, tmp_path, "batch", "last.pt")
    (jump,) = Life(tmp_path / "record").jumps
    assert jump.command == "trainmem measure spike --at 93 --updates 48 -- TRAIN_COMMAND"


def test_the_signs_of_a_calm_job_are_its_own_figures(tmp_path):
    model, optimizer = apart(train, tmp_path, "none")
    last = read_record(tmp_path / "record").rows[-1]
    gradients = {weight: weight.grad for weight in model.parameters()}
    ratios = [(g**2 / optimizer.state[w]["exp_avg_sq"]).mean().sqrt() for w, g in gradients.items()]
    norm = torch.nn.utils.parameters_to_vector(gradients.values()).norm()
    assert last["gradient_norm"] == pytest.approx(norm.item(), rel=1e-3)
    assert last["gradient_over_v"] == pytest.approx(
        max(ratios).item() * (1 - 0.999**150) ** 0.5, rel=1e-3
    )
    counts = [last[name] for name in ("optimizer_steps", "scale", "epoch", "in_eval_mode")]
    assert counts == [150, 2**16, 3, 0]
    assert Life(tmp_path / "record").jumps == []
