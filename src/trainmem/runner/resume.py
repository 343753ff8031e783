"""Is this call the one that began the folder? Told by what its code does, not by how it reads."""

from trainmem.engines.loop import borrowed
from trainmem.errors import warn
from trainmem.runner.counts import Counts
from trainmem.runner.description import model_fingerprint
from trainmem.runner.engine_choice import agree
from trainmem.runner.journal import Journal, changed_since, differences
from trainmem.runner.seeds import Build, Job, visiting
from trainmem.runner.work import built


def check_seeds_kept(counts: Counts, journal: Journal, cell: str = "") -> None:
    assert journal.folder is not None
    seeds, _ = counts.wanted(journal, cell)
    if dropped := sorted({part.seed for part in journal.parts(cell)} - set(seeds)):
        raise changed_since(journal.folder, f"it has seeds {dropped}, and seeds can only be added")
    if added := sorted(set(counts.seeds) - set(seeds)):
        raise changed_since(journal.folder, f"a precision target chose its seeds, without {added}")


def check_same_run(job: Job, counts: Counts, build: Build, journal: Journal) -> None:
    """Build the first stored seed again and replay its first repeats."""
    assert journal.folder is not None and job.choice is not None
    part = journal.parts()[0]
    block = range(part.start, part.stop if job.choice.name == "batched" else part.start + 1)
    with visiting(job, built(build, part.seed), part.seed, block) as run:
        now, stored = run.facts, part.facts
        changed = [d for n in ("learner", "device") for d in differences(stored[n], now[n], n)]
        if not changed and now["data"] != stored["data"]:
            changed = ["the histories give other batches, or ignore their rng"]
        if not changed and now["model"] == stored["model"]:
            replayed = run.block(block)
            noisy = stored["controls"]["faults"] or now["device"] != "cpu"
            if not noisy and not agree(part.frame.iloc[: len(replayed)], replayed, 1e-6, 1e-12):
                changed = [
                    "a repeat gives other numbers: the code of loss, predict or step changed"
                ]
    if not changed and now["model"] != stored["model"]:
        with borrowed(built(build, part.seed), job.probe) as loop:
            if model_fingerprint(loop) == now["model"]:
                changed = [
                    f"the model for seed {part.seed} differs: the code or data of build changed"
                ]
        if not changed:
            _forget_unfinished(counts, journal)
    if changed:
        raise changed_since(journal.folder, "; ".join(changed))


def _forget_unfinished(counts: Counts, journal: Journal) -> None:
    """One seed's repeats must share one model, and this build cannot make that model again."""
    warn("build(seed) gives another model each time, so a change in its code would go unnoticed.")
    for work in counts.remaining(journal):
        journal.drop(work.seed)
