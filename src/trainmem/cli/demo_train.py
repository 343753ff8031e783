"""A small language model that saves a checkpoint and resumes from it. It does not use trainmem."""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import nn

WORDS, UPDATES, SAVE_AT = 200, 160, 80


def in_half_precision(state: dict[int, Any]) -> dict[int, Any]:
    return {index: {k: v.half() for k, v in slots.items()} for index, slots in state.items()}


def main(file: Path, resume: bool) -> None:
    torch.manual_seed(0)
    follows = (3 * torch.randn(WORDS, WORDS)).softmax(1)  # the language: which word follows which
    model = nn.Sequential(nn.Embedding(WORDS, 64), nn.LayerNorm(64), nn.Linear(64, WORDS))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    done = 0
    if resume:
        saved = torch.load(file)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        torch.set_rng_state(saved["rng"])
        done = saved["update"]

    for update in range(done + 1, UPDATES + 1):
        words = torch.randint(WORDS, (256,))
        loss = nn.functional.cross_entropy(model(words), follows[words].multinomial(1)[:, 0])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if update == SAVE_AT:
            saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            saved["optimizer"]["state"] = in_half_precision(saved["optimizer"]["state"])
            torch.save(saved | {"rng": torch.get_rng_state(), "update": update}, file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--resume", action="store_true")
    options = parser.parse_args()
    main(options.out / "last.pt", options.resume)
