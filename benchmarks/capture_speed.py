"""Time recording and replaying against the script's own update, on distilgpt2, in one process.

Usage: python benchmarks/capture_speed.py [--rows 2] [--tokens 64] [--updates 12] [--rounds 1]
"""

import argparse
import statistics
import time

import torch
import transformers

import trainmem as tm
from trainmem.learner.batches import private_copy
from trainmem.state.values import byte_count

parser = argparse.ArgumentParser()
for name, default in {"rows": 2, "tokens": 64, "updates": 12, "rounds": 1}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
parser.add_argument("--width", type=int, help="a new model of this width, with no download")
options = parser.parse_args()
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
if options.width:
    config = transformers.GPT2Config(n_layer=6, n_embd=options.width, n_head=4)
    model = transformers.GPT2LMHeadModel(config)
else:
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
model.to(device).train()
optimizer = torch.optim.AdamW(model.parameters(), 1e-5)


def update():
    tokens = torch.randint(50_000, (options.rows, options.tokens), device=device)
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def seconds(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - began


def replay(run, batch):
    run.learner.step(model, private_copy(batch, device))


times = {"own": [], "recorded": [], "replayed": []}
update()
for _ in range(options.rounds):
    recorded = []
    with tm.capture(at=1, updates=options.updates) as run:
        while True:
            recorded.append(seconds(update))
    assert run.faithful == "yes", run.reason
    # The first is before the recording, and the second also takes the snapshot.
    times["recorded"] += recorded[2:]
    for batch in run.updates:  # in turns, since the machine's speed drifts
        times["own"].append(seconds(update))
        times["replayed"].append(seconds(replay, run, batch))

own, recording, replaying = (statistics.median(each) for each in times.values())
print(f"own update {own:.3f} s on {device}, and {recorded[1] - own:.2f} s once for the snapshot")
print(f"recording {recording / own:.2f}x, replay {replaying / own:.2f}x")
print(f"{byte_count(run.updates) / len(run.updates):,.0f} bytes a tape")
