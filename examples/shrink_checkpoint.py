"""Which of AdamW's state can a checkpoint of distilgpt2 do without, in mid fine-tune?

    python examples/shrink_checkpoint.py --text book.txt

Without --text it runs a tiny, untrained model on the bytes of Python's own manual, offline.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import trainmem as tm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", type=Path, help="English text in UTF-8, of 100,000 characters")
parser.add_argument("--out", type=Path, default=Path("runs/shrink-checkpoint"))
parser.add_argument("--repeats", type=int, default=3)
args = parser.parse_args()
LENGTH, BATCH, UPDATES, STEPS = 16, 4, 40, 8

torch.manual_seed(0)
if args.text:
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    text = args.text.read_text(encoding="utf-8")[:300_000]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"]
else:
    sizes = {"vocab_size": 256, "n_embd": 8, "n_layer": 1, "n_head": 1}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    )
    tokens, UPDATES, STEPS = list(topics["specialnames"].encode()), 4, 2

sequences = torch.tensor(tokens).unfold(0, LENGTH, LENGTH).unique(dim=0)
sequences = sequences[torch.randperm(len(sequences))]
probe = [{"input_ids": sequences[:16], "labels": sequences[:16]}]
rows = [{"input_ids": ids, "labels": ids} for ids in sequences[16:]]

# The embedding, which is also the output layer, stays frozen; the blocks are trained.
model.train().get_input_embeddings().requires_grad_(False)
trained = [p for p in model.parameters() if p.requires_grad]
optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
for batch in torch.utils.data.DataLoader(rows[: UPDATES * BATCH], BATCH):
    model(**batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

result = tm.impact(
    tm.Learner(model, optimizer),
    tm.histories.batches(rows[UPDATES * BATCH :], steps=STEPS, batch_size=BATCH),
    probe,
    changes=["optimizer reset", "first moment dropped", "optimizer in bf16", "optimizer in fp16"],
    points=3,
    repeats=args.repeats,
    out=args.out,
)
print(result)
