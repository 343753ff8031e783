"""A Hugging Face Trainer script that knows nothing of trainmem."""

import argparse
from pathlib import Path

import loopback  # noqa: F401
import torch
from transformers import (
    EarlyStoppingCallback,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainingArguments,
    set_seed,
)

parser = argparse.ArgumentParser()
parser.add_argument("--out")
parser.add_argument("--fault", default="none")
parser.add_argument("--resume", action="store_true")
options = parser.parse_args()

set_seed(0)
rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(30, (48, 8))]
model = GPT2LMHeadModel(GPT2Config(vocab_size=30, n_positions=8, n_embd=8, n_layer=1, n_head=2))
patient = {}
if options.fault.startswith("patience"):
    # The loss is to grow, so each evaluation is a bad one.
    patient = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
    patient |= {"greater_is_better": True}
    patient |= {"restore_callback_states_from_checkpoint": options.fault.endswith("cured")}
settings = TrainingArguments(
    options.out,
    max_steps=14,
    save_steps=6 if options.fault == "boundary" else 4,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    learning_rate=0.01,
    ignore_data_skip=options.fault == "data",
    use_cpu=True,
    report_to=[],
    disable_tqdm=True,
    **patient,
)
if options.resume and options.fault == "rng":
    for path in Path(options.out).glob("*/rng_state.pth"):
        path.unlink()
if options.resume and options.fault == "rng-of-rank-1" and settings.process_index == 1:
    for path in Path(options.out).glob("*/rng_state_1.pth"):
        path.unlink()
callbacks = [EarlyStoppingCallback(early_stopping_patience=50)] if patient else []
trainer = Trainer(model, settings, train_dataset=rows, eval_dataset=rows[:4], callbacks=callbacks)
trainer.train(resume_from_checkpoint=options.resume or None)
