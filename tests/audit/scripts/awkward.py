"""One plain loop, with one thing in it that real jobs do. With "lost", no moments are loaded."""

import io
import os
import sqlite3
import sys
import weakref
from pathlib import Path

import run_noise
import torch
from torch import nn

file, words, resume = Path(sys.argv[2], "last.pt"), sys.argv[4].split("+"), "--resume" in sys.argv


def build():
    width = 1200 if "large" in words else 64
    model = nn.Sequential(nn.Linear(64, width), nn.Linear(width, width), nn.Linear(width, 64))
    if "large" in words:
        model.insert(1, nn.Linear(width, width))
        model.insert(1, nn.Linear(width, width))
    if "float8" in words:
        from torchao.quantization import Float8WeightOnlyConfig, quantize_

        quantize_(model[1].requires_grad_(False), Float8WeightOnlyConfig())
    trained = [p for p in model.parameters() if p.requires_grad]
    if "8bit" in words:
        from torchao.optim import AdamW8bit

        return model, AdamW8bit(trained)
    return model, torch.optim.AdamW(trained)


def save(state):
    if "bucket" not in words:
        return torch.save(state, file)
    torch.save(state, memory := io.BytesIO())
    with sqlite3.connect("bucket.db") as bucket:
        return bucket.execute("update objects set body = ?", [memory.getvalue()])


def backward(loss):
    if "engine" not in words:
        return loss.backward()
    return torch.autograd.Variable._execution_engine.run_backward(
        tensors=(loss,),
        grad_tensors=(torch.ones_like(loss),),
        keep_graph=False,
        create_graph=False,
        inputs=(),
        allow_unreachable=True,
        accumulate_grad=True,
    )


def main():
    torch.manual_seed(0)
    model, optimizer = build()
    run = torch.compile(model, fullgraph=True, backend="eager") if "compiled" in words else model
    memory = torch.zeros(8)
    views = [memory, memory.view(torch.int32)]  # noqa: F841
    start, outputs = 0, []
    if resume:
        weights, moments, start = torch.load(
            file, weights_only="8bit" not in words and "float8" not in words
        )
        model.load_state_dict(weights)
        os.environ["OTHER_KERNEL"] = "1"
        if "lost" not in words:
            optimizer.load_state_dict(moments)
    last = start + 3 if "end" in words else 13 if "large" in words else 7
    for step in range(start, last):
        x = torch.randn(8, 64, generator=torch.Generator().manual_seed(step))
        if "compiled" in words:
            from torch.nn.attention.flex_attention import flex_attention

            x = flex_attention(*[x[None, None]] * 3)[0, 0]
        output = run(x)
        if "kernel" in words and os.environ.get("OTHER_KERNEL"):
            output = output.bfloat16().float()
        assert not any(earlier() is not None for earlier in outputs[:-1]), "an old output is alive"
        outputs.append(weakref.ref(output))
        noise = 1 + 1e-9 * run_noise.urandom(1)[0] * ("noisy" in words)
        backward(noise * (output - x).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        if step == 2 or ("again" in words and step == 5):
            save([model.state_dict(), optimizer.state_dict(), step + 1])


main()
