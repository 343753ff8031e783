"""A run that the first release left unfinished continues to the table that it would have given.

The model is one weight, read as a value, and every number is a short binary fraction. So no step
rounds, and the fixture is the same on every machine. To write it, run this file with that release.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import torch

import trainmem as tm

FIXTURE = Path(__file__).parent / "fixtures" / "unfinished-1"


def build(seed):
    model = torch.nn.Linear(1, 1, bias=False).double()
    torch.nn.init.constant_(model.weight, seed + 1)
    return tm.Learner(
        model,
        torch.optim.SGD(model.parameters(), lr=0.25, momentum=0.5),
        loss=lambda model, c: (model.weight - c).square().sum() / 2,
        predict=lambda model, batch: model.weight,
        outputs="values",
    )


def run(out, stop_at=None):
    drawn = []

    def histories(rng):
        seed, repeat = rng.bit_generator.seed_seq.entropy
        drawn.append((seed, repeat))
        if (seed, repeat) == stop_at:
            raise KeyboardInterrupt
        return [repeat / 2, 1.0], [seed - 3.0, repeat / 4], [2.0, -1.0]

    probe = [torch.zeros(1)]
    return tm.backflow(build, histories, probe, seeds=2, repeats=10, engine="loop", out=out), drawn


def test_an_unfinished_run_of_the_first_release_continues(tmp_path):
    folder = Path(shutil.copytree(FIXTURE, tmp_path / "run"))
    journal = folder / "parts" / "journal.json"
    stored = json.loads(journal.read_text())
    stored["identity"]["torch"] = str(torch.__version__)  # a folder is tied to its version
    journal.write_text(json.dumps(stored))
    result, drawn = run(folder)
    pd.testing.assert_frame_equal(result.frame, pd.read_parquet(FIXTURE / "whole.parquet"))
    assert (1, 9) in drawn and (1, 7) not in drawn


if __name__ == "__main__":
    whole, _ = run(None)
    try:
        run(FIXTURE, stop_at=(1, 9))
    except KeyboardInterrupt:
        whole.frame.to_parquet(FIXTURE / "whole.parquet")
