"""The weight of a loss, and which losses --allow accepts."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, RandomSampler
from watching.jobs import apart, run, watched

from trainmem.watching.life import Life
from trainmem.watching.loads import comes_last_as_text
from trainmem.watching.store import RankVerdict, SaveId
from trainmem.watching.verdicts import JobVerdict

X = torch.linspace(-1, 1, 128).view(32, 4)
EPOCH, SAVE_AT = 4, 8


class Augmented(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return X[row] + 0.1 * torch.randn(4)


def shuffled(first):
    loader = DataLoader(Augmented(), 8, shuffle=True)
    return (batch for _ in range(first // EPOCH, 5) for batch in loader)


def in_order(first):
    loader = DataLoader(Augmented(), 8)
    return (batch for _ in range(first // EPOCH, 5) for batch in loader)


def shuffled_by_its_own(first):
    for epoch in range(first // EPOCH, 5):
        sampler = RandomSampler(X, generator=torch.Generator().manual_seed(epoch))
        yield from DataLoader(Augmented(), 8, sampler=sampler)


def drawn(first):
    return (X[torch.randint(len(X), (8,))] for _ in range(first, 20))


def shuffled_after_a_while(first):
    yield from (X[8 * step % 24 :][:8] + step for step in range(first, SAVE_AT + 2))
    yield from drawn(SAVE_AT + 2)


class SkipsInEachEpoch:
    """The save comes after two batches of the second epoch."""

    def __init__(self, first):
        self.epoch, self.skip = divmod(first, 6)
        self.skips_again = bool(first)

    def __iter__(self):
        for epoch in range(self.epoch, 5):
            for batch in range(self.skip, 6):
                yield X[batch : batch + 8] + epoch
            self.skip *= self.skips_again


def train(folder, batches, until, *, resumes=False, restores=False, allowed=()):
    with watched(folder, allowed=allowed):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        step = 0
        if resumes:
            saved = torch.load(folder / "last.pt")
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            step = SAVE_AT
            if restores:
                torch.set_rng_state(saved["rng"])
        for x in batches(step):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if step == SAVE_AT:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save(state | {"rng": torch.get_rng_state()}, folder / "last.pt")
            if step == until:
                break


def resumed(folder, batches, until=14, **options):
    apart(train, folder, batches, until)
    apart(train, folder, batches, 14, resumes=True, **options)
    (resume,) = Life(folder / "record").to_dict()["resumes"]
    return resume, {loss["carrier"] for loss in resume["lost"]}


@pytest.mark.parametrize("until", [SAVE_AT, 14], ids=["ends at the save", "lives on"])
@pytest.mark.parametrize("batches", [shuffled, drawn])
def test_to_allow_generators_does_not_pass_a_replay(tmp_path, capsys, batches, until):
    resume, carriers = resumed(tmp_path, batches, until, allowed=["rng"])
    assert (carriers, resume["passed"]) == ({"rng", "data"}, False)
    assert resume["rows"]["shift"] == -SAVE_AT
    assert "It repeats 8 batches" in capsys.readouterr().err


@pytest.mark.parametrize("batches", [in_order, shuffled_by_its_own])
def test_other_augmentations_are_only_a_lost_generator(tmp_path, batches):
    resume, carriers = resumed(tmp_path, batches, allowed=["rng"])
    assert (carriers, resume["restored"]) == ({"rng"}, "no")
    assert (resume["rows"]["rows"], resume["rows"]["batches"]) == ("prepared differently", 6)


def test_a_fixed_order_rightly_begins_again_after_a_save_and_an_exit(tmp_path):
    assert resumed(tmp_path, in_order, SAVE_AT)[1] == {"rng"}


def test_an_allowed_generator_that_chooses_later_rows_is_lost_data(tmp_path):
    resume, carriers = resumed(tmp_path, shuffled_after_a_while, allowed=["rng"])
    assert (carriers, resume["parted_at"], resume["passed"]) == ({"rng", "data"}, 11, False)


def test_batches_that_are_skipped_later_are_counted(tmp_path):
    resume, carriers = resumed(tmp_path, SkipsInEachEpoch, 20, restores=True)
    assert (carriers, resume["parted_at"]) == ({"data"}, 13)
    assert resume["rows"]["sentence"] == "It skips 2 batches."


LOST = {"lost": [("rng", "noise"), ("other", "ema.updates")]}
DOUBTED = {"open": ["the effect"], "about": {"the effect": ["ema.updates", "seen"]}}


@pytest.mark.parametrize(
    ("findings", "allowed", "answer"),
    [
        (LOST, ["rng", "ema"], "yes"),
        (LOST, ["noise", "other"], "no"),  # that word is the audit's, and never a path
        (LOST, ["rng", "ema.update"], "no"),
        (DOUBTED, ["ema.updates", "seen"], "yes"),
        (DOUBTED, ["ema.updates"], "unknown"),
        (DOUBTED, ["other"], "unknown"),  # only a path accepts a doubt
        (LOST | DOUBTED, ["rng", "other"], "unknown"),
        (LOST | DOUBTED, ["rng", "other", "seen"], "yes"),
        ({"open": ["all of it"]}, ["seen"], "unknown"),
    ],
)
def test_what_is_allowed(findings, allowed, answer):
    verdict = RankVerdict(1, save=SaveId(1, 4, 0), allowed=allowed, **findings)
    job = JobVerdict(2, {0: verdict})
    assert job.but_for_the_allowed == answer
    assert job.fails_a_strict_watch == (answer == "no")
    assert job.restored == ("no" if verdict.lost else "unknown")
    assert ("All of that is allowed." in job.lines()) == (answer == "yes")


@pytest.mark.parametrize(
    ("name", "loaded", "command", "expected"),
    [
        ("step-{}.pt", 6, ["--resume"], True),
        ("checkpoint-{}/model.pt", 6, [], True),
        ("step-{}.pt", 6, ["--resume", "out/step-6.pt"], False),
        ("step-{}.pt", 12, [], False),
        ("step-{:04}.pt", 6, [], False),
        ("last.pt", 6, [], False),
    ],
)
def test_a_save_that_is_the_last_only_as_text(tmp_path, name, loaded, command, expected):
    for step in (6, 12, 18):
        (path := tmp_path / "out" / name.format(step)).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert comes_last_as_text([str(tmp_path / "out" / name.format(loaded))], command) == expected


def test_to_pass_a_later_save_over_in_that_way_is_no_yes(tmp_path):
    run(tmp_path, until=12)
    run(tmp_path, resume=8)
    (tmp_path / "12.pt").unlink()
    run(tmp_path, resume=8, until=9)
    resumes = Life(tmp_path / "record").to_dict()["resumes"]
    assert [resume["restored"] for resume in resumes] == ["unknown", "yes"]
