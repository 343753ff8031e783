"""Fine-tune distilgpt2 with AdamW, then ask where its memory lives and how long it lasts.

    python examples/language_model.py --text book.txt

Without --text it runs a tiny, untrained model on the bytes of Python's own manual, offline.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import trainmem as tm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--text", type=Path, help="English text in UTF-8, of 100,000 characters or more"
)
parser.add_argument("--out", type=Path, default=Path("runs/language-model"))
args = parser.parse_args()
LENGTH, BATCH, UPDATES = 64, 4, 30

torch.manual_seed(0)
if args.text:
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    text = args.text.read_text(encoding="utf-8")[:300_000]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"]
else:
    sizes = {"vocab_size": 256, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    )
    tokens = list(topics["specialnames"].encode())

sequences = torch.tensor(tokens).unfold(0, LENGTH, LENGTH).unique(dim=0)
rows = [{"input_ids": ids, "labels": ids} for ids in sequences[torch.randperm(len(sequences))]]
held_out, training = rows[:8], rows[8:]

model.train()  # from_pretrained leaves it in eval mode
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5 if args.text else 3e-3, fused=True)
for batch in torch.utils.data.DataLoader(training[: UPDATES * BATCH], BATCH):
    model(**batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

# One state of distilgpt2 with AdamW is 1 GB, so the branches wait on disk.
learner = tm.Learner(model, optimizer, snapshots="disk")
probe = torch.utils.data.DataLoader(held_out, BATCH)
unseen = training[UPDATES * BATCH :]

shares = tm.attribute(
    learner, tm.histories.rows(unseen, k=2, batch_size=BATCH), probe, repeats=3, metrics=["tv"]
)
print(shares, end="\n\n")
shares.save(args.out / "shares")

longer = tm.histories.rows(unseen, k=2, b_steps=10, batch_size=BATCH)
curve = tm.memory_curve(learner, longer, probe, conditions="carry", repeats=3, metrics=["tv"])
print(curve)
curve.save(args.out / "curve")
