"""Which of the tests' jobs does torchdata's StatefulDataLoader resume exactly?

The job is edited for it: it saves the loader's state and the three global generators, and sets
those once the loader's iterator exists. With --keep all of these jobs are exact, unedited.
"""

import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "keeping"))
import job_parts
import jobs

JOBS = [
    "plain",
    "persistent",
    "generator_of_its_own",
    "generators_in_the_data_set",
    "weighted",
    "sampler_with_a_past",
    "sampler_that_draws_late",
    "stream",
    "stream_with_state",
]


def by_steps(loader):
    job = job_parts.Job().load()
    file = Path(job_parts.run.file).with_suffix(".data")
    if job_parts.run.resume:
        place, states = torch.load(file, weights_only=False)
        loader.load_state_dict(place)
    batches = iter(loader)
    if job_parts.run.resume:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
    while job.done < job_parts.UPDATES:
        if (inputs := next(batches, None)) is None:
            batches = iter(loader)
            continue
        job.update(inputs)
        if job.done == job_parts.run.save_at:
            states = random.getstate(), np.random.get_state(), torch.get_rng_state()
            torch.save([loader.state_dict(), states], file)
    return job


def weights(name, **options):
    vars(job_parts.run).update(options)
    job_parts.JITTER = np.random.default_rng(5)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    return torch.nn.utils.parameters_to_vector(getattr(jobs, name)().model.parameters())


job_parts.DataLoader, jobs.by_steps = StatefulDataLoader, by_steps
with tempfile.TemporaryDirectory() as folder:
    job_parts.run.file = f"{folder}/last.pt"
    for name in JOBS:
        for workers in (2,) if name == "persistent" else (0, 2):
            first, resumed = (weights(name, workers=workers, resume=r) for r in (False, True))
            print(f"{name}, {workers} workers:", "exact" if first.equal(resumed) else "differs")
