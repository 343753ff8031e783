"""How often does `trainmem watch` raise a false alarm on a correct, noisy resume?

    python benchmarks/watch_alarms.py [--resumes 600] [--precision bf16]

Each resume repeats 1,000 updates of a small ReLU network, from the very state at which its earlier
life had saved. Only rounding sets the two apart, as an atomic sum on a GPU would: a share of the
activations and of the gradients moves by its last bit. The rows of both lives go through the
watch's own `Follower`. It is given a suspect to blame, without which it would only say unknown.

The networks differ in seed, rate, share of noisy elements and age, and are trained side by side.
With --fault, each resume has its loss scaled by 1.5 from one update on, and should be caught.
"""

import argparse
from collections import Counter

import torch
from torch.nn import functional

from trainmem.records.rows import Row
from trainmem.state.divergence import WEIGHTS_SAMPLE
from trainmem.watching.findings import Doubt
from trainmem.watching.following import Follower
from trainmem.watching.overlap import Overlap

FEATURES, WIDTH, CLASSES, BATCH = 8, 16, 4, 16
RATES = (1e-3, 3e-3, 1e-2, 3e-2, 1e-1)  # the last is on the edge of stability
NOISY_SHARES = (1e-4, 1e-2, 0.5)
# The type of the passes, and of the weights and moments.
PRECISIONS = {
    "bf16": (torch.bfloat16, torch.bfloat16),
    "mixed": (torch.bfloat16, torch.float32),
    "float32": (torch.float32, torch.float32),
}


def rounded_otherwise(tensor, shares, noise):
    draw = torch.rand(tensor.shape, generator=noise)
    flips = (draw < shares / 2).float() - (draw > 1 - shares / 2).float()
    return (tensor.float() * (1 + flips * torch.finfo(tensor.dtype).eps)).to(tensor.dtype)


def train(state, steps, precision, noise):
    """Adam on each network's own stream. Returns the losses, and a sample of the weights."""
    computed, kept = PRECISIONS[precision]
    weights, means, squares, teacher, rates, shares = state
    losses, samples = [], []
    for step in steps:
        x = torch.randn(len(rates), BATCH, FEATURES, generator=torch.Generator().manual_seed(step))
        y = (x @ teacher).argmax(2)
        used = [weight.detach().to(computed).requires_grad_() for weight in weights]
        hidden = rounded_otherwise(x.to(computed) @ used[0], shares, noise)
        logits = hidden.relu() @ used[1]
        loss = functional.cross_entropy(logits.to(kept).transpose(1, 2), y, reduction="none")
        gradients = torch.autograd.grad(loss.mean(1).sum(), used)
        for weight, mean, square, gradient in zip(weights, means, squares, gradients, strict=True):
            gradient = rounded_otherwise(gradient, shares, noise).to(kept)
            mean.lerp_(gradient, 0.1)
            square.lerp_(gradient.square(), 0.01)
            change = mean / (1 - 0.9**step) / ((square / (1 - 0.99**step)).sqrt() + 1e-8)
            weight -= (rates * change).to(kept)
        losses.append(loss.detach().mean(1).double())
        samples.append(weights[0].flatten(1)[:, ::2].double().sum(1))
    return torch.stack(losses).T.tolist(), torch.stack(samples).T.tolist()


def two_lives(resumes, saved_after, overlap, precision, seed):
    """For each network, the losses and samples of its earlier life and of its resume."""
    generator = torch.Generator().manual_seed(seed)
    kept = PRECISIONS[precision][1]
    shapes = ((FEATURES, WIDTH), (WIDTH, CLASSES))
    weights = [(0.3 * torch.randn(resumes, *s, generator=generator)).to(kept) for s in shapes]
    means, squares = ([torch.zeros_like(weight) for weight in weights] for _ in range(2))
    teacher = torch.randn(resumes, FEATURES, CLASSES, generator=generator)
    rates, shares = (
        torch.tensor([options[index % len(options)] for index in range(resumes)]).view(-1, 1, 1)
        for options in (RATES, NOISY_SHARES)
    )
    fixed = (teacher, rates, shares)
    train((weights, means, squares, *fixed), range(1, saved_after + 1), precision, generator)
    steps = range(saved_after + 1, saved_after + overlap + 1)
    lives = []
    for _ in range(2):
        copies = ([tensor.clone() for tensor in part] for part in (weights, means, squares))
        lives.append(zip(*train((*copies, *fixed), steps, precision, generator), strict=True))
    return zip(*lives, strict=True)


def judged(earlier, resumed, saved_after, precision, fault_at=None):
    """Would the watch say that state was lost? And the largest gap between the two losses."""

    def rows(life, fault_at):
        for step, (loss, sample) in enumerate(zip(*life, strict=True), saved_after + 1):
            loss *= 1.5 if fault_at and step >= saved_after + fault_at else 1
            yield Row(step, 1, [0.1], {WEIGHTS_SAMPLE: repr(sample)}, {"loss": loss})

    is_precise = precision == "float32"
    overlap = Overlap(list(rows(earlier, None)), is_precise=is_precise, saved_after=saved_after)
    first, *later = rows(resumed, fault_at)
    follower = Follower(overlap, first, [Doubt("other", "a suspect")], [])
    parting = next(filter(None, map(follower.see, later)), None)
    return overlap.is_far(first) or bool(parting and parting.lost), max(map(overlap.gap, later))


def alarms(resumes, precision, *, overlap=1000, fault_at=None, seed=0):
    counts = Counter()
    for saved_after in (20, 500):
        lives = two_lives(resumes // 2, saved_after, overlap, precision, seed + saved_after)
        for earlier, resumed in lives:
            is_alarm, gap = judged(earlier, resumed, saved_after, precision, fault_at)
            counts.update(resumes=1, alarms=is_alarm, apart_by_3_percent=gap > 0.03)
    return dict(counts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--resumes", type=int, default=600)
    parser.add_argument("--precision", choices=PRECISIONS, action="append")
    parser.add_argument("--fault", type=int, metavar="UPDATE", help="counted from the resume")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    for precision in args.precision or PRECISIONS:
        overlap = args.fault + 10 if args.fault else 1000
        counts = alarms(
            args.resumes, precision, overlap=overlap, fault_at=args.fault, seed=args.seed
        )
        print(precision, counts, flush=True)
