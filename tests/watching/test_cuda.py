"""A watch on a real GPU: it never waits for it, and it follows a step that is a CUDA graph."""

import pytest
import torch
from torch import nn
from watching.jobs import apart, watched

from trainmem.records.log import read_record
from trainmem.state.checksums import tensor_checksums
from trainmem.watching.life import Life

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 1))
    rate = torch.tensor(0.01, device="cuda")
    optimizer = torch.optim.AdamW(model.cuda().parameters(), rate, fused=True, capturable=True)
    return model, optimizer, torch.amp.GradScaler(), torch.randn(8, 16, device="cuda")


def update(model, optimizer, scaler, x):
    with torch.autocast("cuda"):
        loss = model(x).square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    return loss.detach()


def losses_in(folder):
    return [row["loss"] for row in read_record(folder / "record").rows]


def test_no_ordinary_update_waits_for_the_gpu(tmp_path, capsys):
    @watched(tmp_path)
    def job():
        parts = build()
        losses = [update(*parts)]
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(200):
                parts[1].zero_grad()
                losses.append(update(*parts))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return torch.stack(losses).tolist()

    assert apart(job) == losses_in(tmp_path)
    assert "stopped" not in capsys.readouterr().err


def graphed(folder):
    parts = build()
    losses = []
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        for _ in range(3):
            parts[1].zero_grad()
            losses.append(update(*parts))
    torch.cuda.current_stream().wait_stream(side)
    parts[1].zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = update(*parts)
    for replay in range(20):
        graph.replay()
        losses.append(loss.clone())
        if replay == 9:
            torch.save([part.state_dict() for part in parts[:3]], folder / "last.pt")
    return torch.stack(losses).tolist()


def test_the_replays_of_a_cuda_graph_are_updates(tmp_path):
    assert apart(watched(tmp_path)(graphed), tmp_path) == losses_in(tmp_path) == graphed(tmp_path)
    assert [save["step"] for save in Life(tmp_path / "record").to_dict()["saves"]] == [13]


@pytest.mark.parametrize("until", [4, 6], ids=["ends at the save", "lives on"])
def test_the_generator_of_a_gpu_is_judged(tmp_path, until):
    def job(steps, restores_generator=True):
        with watched(tmp_path):
            parts = build()
            if steps[0]:
                *states, generator = torch.load(tmp_path / "last.pt")
                for part, state in zip(parts, states, strict=False):
                    part.load_state_dict(state)
                if restores_generator:
                    torch.cuda.set_rng_state(generator)
            for step in steps:
                parts[1].zero_grad()
                update(*parts)
                if step == 3:
                    states = [part.state_dict() for part in parts[:3]]
                    torch.save([*states, torch.cuda.get_rng_state()], tmp_path / "last.pt")

    apart(job, range(until))
    apart(job, range(4, 8))
    apart(job, range(4, 8), restores_generator=False)
    right, faulty = Life(tmp_path / "record").to_dict()["resumes"]
    assert right["restored"] == "yes", right
    assert [loss["carrier"] for loss in faulty["lost"]] == ["rng"], faulty


def test_checksums_on_a_gpu_are_those_of_the_cpu():
    large = torch.randn(300, 101)
    tensors = [large, large.T, large[1:], large[2:].half(), large[0, 0], large[:0], large[0] > 0]
    tensors += [large.long()[:, :50], large.to_sparse(), large[:3, :1].bfloat16(), large[:2, 5][:1]]
    moved = large.cuda()
    on_gpu = [moved, moved.T, moved[1:], moved.half()[2:], *(t.cuda() for t in tensors[4:])]
    assert tensor_checksums(on_gpu) == tensor_checksums(tensors)
