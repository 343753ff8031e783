"""The Hugging Face Trainer on a model of distilgpt2's shape, with a save every 200 updates.

python trainer.py DIR [UPDATES]
"""

import sys

import torch
import transformers

on_gpu = torch.cuda.is_available()
transformers.set_seed(0)
tokens = torch.randint(50_257, (4000, 256 if on_gpu else 16))
rows = [{"input_ids": row, "labels": row} for row in tokens]
arguments = transformers.TrainingArguments(
    sys.argv[1],
    max_steps=int(sys.argv[2]) if sys.argv[2:] else 210,
    per_device_train_batch_size=8 if on_gpu else 1,
    bf16=on_gpu,
    dataloader_num_workers=1,
    eval_strategy="steps",
    eval_steps=200,
    save_steps=200,
    save_total_limit=1,
    disable_tqdm=True,
    report_to=[],
)
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:32]).train()
