"""Impact: each change against deep copies, and the decision where the right one is known."""

import copy
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import toys
import twin
from torch import nn
from torch.optim import lr_scheduler as schedules
from torch.optim.swa_utils import AveragedModel

import trainmem as tm
from trainmem.learner.borrowing import borrowed
from trainmem.learner.loop import LoopEngine
from trainmem.measure.changes.state import _restart_schedule
from trainmem.measure.paired import scorer_for

ENGINES = pytest.mark.parametrize("engine", ["loop", "batched"])


def data(rng, steps=4):
    return toys.batches(steps, int(rng.integers(2**31)))


def text(result):
    return " ".join(str(result).split())


def slots(optimizer, *names):
    return [state[name] for state in optimizer.state.values() for name in names]


def by_hand(name, start, batches):
    model, optimizer = copy.deepcopy(start)
    if name.startswith(("optimizer reset", "moments rebuilt")):
        optimizer = toys.adamw(model.parameters())
    if name == "moments rebuilt":
        scratch = copy.deepcopy((model, optimizer))
        scratch[1].param_groups[0]["lr"] = 0.0
        seen = twin.train(scratch, batches)[1]
        optimizer.state.update(zip(model.parameters(), seen.state.values(), strict=True))
    if name == "buffers reset":
        model[1].reset_running_stats()
    for slot in slots(optimizer, "exp_avg") if name == "first moment dropped" else ():
        slot.zero_()
    for slot in slots(optimizer, "exp_avg", "exp_avg_sq"):
        if name == "moments zeroed":
            slot.zero_()
        elif name.startswith("optimizer in"):
            slot.copy_(slot.to(torch.bfloat16 if "bf16" in name else torch.float16))
    return twin.losses((model, optimizer), batches, [0.5, 1, 1, 1] if "warm-up" in name else None)


@ENGINES
def test_each_built_in_change_matches_deep_copies(engine):
    learner = toys.trained(model=toys.cnn, optimizer=toys.adamw)
    before, start = toys.everything(learner), (learner.model, learner.optimizers[0])
    result = tm.impact(learner, data, toys.PROBE, repeats=2, engine=engine)
    toys.assert_same(toys.everything(learner), before)
    assert result.manifest["engine"]["name"] == engine and len(result.verdicts) == 9
    drawn = [data(np.random.default_rng([0, repeat])) for repeat in range(2)]
    for name, rows in result.summary.groupby("change"):
        expected = np.mean([by_hand(name, start, b) - twin.losses(start, b) for b in drawn], 0)
        assert rows["step"].tolist() == [1, 2, 3, 4] and np.abs(expected).max() > 1e-7
        np.testing.assert_allclose(rows["mean"], expected, rtol=1e-7, atol=1e-12)
    size = 8 * sum(p.numel() for p in learner.model.parameters())
    saved = result.verdicts.set_index("change")["bytes_saved"]
    named = ["first moment dropped", "moments zeroed", "optimizer in bf16", "warm-up alone"]
    assert saved[named].tolist() == [size, 2 * size, 2 * size * 3 / 4, 0]


def replaced(learner):
    learner.optimizers[0] = toys.adamw(learner.model.parameters())


def narrowed(learner):
    for state in learner.optimizers[0].state.values():
        state.update({name: state[name].bfloat16() for name in ("exp_avg", "exp_avg_sq")})


def reloaded(learner):
    learner.optimizers[0].load_state_dict(toys.adamw(learner.model.parameters()).state_dict())


@ENGINES
def test_the_users_own_changes_in_the_ways_that_people_write_them(engine):
    learner = toys.trained(optimizer=toys.adamw)
    (optimizer,), before = learner.optimizers, toys.everything(learner)
    held = (optimizer.param_groups[0], [p.data_ptr() for p in learner.model.parameters()])
    own = {"replaced": replaced, "narrowed": narrowed, "reloaded": reloaded}
    own |= {"half": lambda learner: learner.model.half(), "nothing": lambda learner: None}
    own |= {"reset": "optimizer reset", "bf16": "optimizer in bf16"}
    result = tm.impact(learner, data, toys.PROBE, changes=own, repeats=2, engine=engine)
    toys.assert_same(toys.everything(learner), before)
    assert learner.optimizers == [optimizer] and optimizer.param_groups[0] is held[0]
    assert [p.data_ptr() for p in learner.model.parameters()] == held[1]
    rows = result.verdicts.set_index("change")
    for name, same in (("replaced", "reset"), ("reloaded", "reset"), ("narrowed", "bf16")):
        pd.testing.assert_series_equal(rows.loc[name], rows.loc[same], check_names=False)
    assert 0 < abs(rows.loc["half", "final"]) < 1e-3 < rows.loc["half", "bytes_saved"]
    assert rows.loc["nothing", ["effect", "peak", "note"]].tolist() == [
        "harmless",
        0,
        "changes nothing",
    ]


def test_a_random_change_is_drawn_anew_for_each_repeat_on_both_engines():
    def noisy(learner):
        learner.model[1].weight.data += torch.randn(6, 16)

    loop, batched = (
        tm.impact(toys.trained(), data, toys.PROBE, changes={"noisy": noisy}, repeats=3, engine=e)
        for e in ("loop", "batched")
    )
    pd.testing.assert_frame_equal(loop.frame, batched.frame)
    assert loop.frame.query("step == 1")["excess"].std() > 0.01


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda learner: setattr(learner, "clip", 1.0), "Learner's clip"),
        (lambda learner: learner.model.append(nn.Tanh()), "layers"),
        (lambda learner: learner.model.register_forward_hook(print), "hooks"),
        (lambda learner: learner.model[1].weight.zero_(), "no_grad"),
        (replaced, "class of optimizer"),
        ("moments rebuilt", "needs one of torch's adaptive"),
        ("moments zerod", "did you mean 'moments zeroed'"),
    ],
)
def test_a_change_that_no_branch_can_hold_is_refused_and_undone(change, message):
    learner = toys.trained()
    before = (toys.everything(learner), repr(learner.model), copy.copy(vars(learner)))
    with pytest.raises(tm.InputError, match=message):
        tm.impact(learner, data, toys.PROBE, changes={"mine": change}, repeats=1)
    toys.assert_same(toys.everything(learner), before[0])
    assert (repr(learner.model), vars(learner)) == before[1:] and not learner.model._forward_hooks


@pytest.mark.parametrize(
    "build",
    [
        partial(schedules.StepLR, step_size=2),
        partial(schedules.LinearLR, total_iters=4),
        partial(schedules.CosineAnnealingLR, T_max=9),
        partial(schedules.CosineAnnealingWarmRestarts, T_0=2, T_mult=2),
        partial(schedules.OneCycleLR, max_lr=1, total_steps=20),
        partial(schedules.CyclicLR, base_lr=0.01, max_lr=1, step_size_up=3),
        partial(schedules.LambdaLR, lr_lambda=lambda step: step / 9),
        lambda o: schedules.SequentialLR(
            o, [schedules.LinearLR(o, total_iters=3), schedules.CosineAnnealingLR(o, 9)], [3]
        ),
        lambda o: schedules.ChainedScheduler([schedules.ConstantLR(o), schedules.StepLR(o, 2)]),
    ],
)
def test_a_restarted_schedule_is_a_new_one(build):
    model = nn.Linear(1, 1)
    scheduler = build(optimizer := toys.momentum(model.parameters()))

    def rates():
        for _ in range(7):
            yield from (optimizer.param_groups[0][name] for name in ("lr", "momentum"))
            optimizer.step()
            scheduler.step()

    first = list(rates())
    _restart_schedule(tm.Learner(model, optimizer, scheduler=scheduler))
    assert list(rates()) == pytest.approx(first)


def test_moments_under_other_names_are_not_said_to_be_zeroed():
    from pytorch_optimizer import AdaBelief

    result = tm.impact(toys.trained(optimizer=AdaBelief), data, toys.PROBE, repeats=1)
    names = set(result.verdicts["change"])
    assert {"first moment dropped", "optimizer in bf16", "optimizer reset"} <= names
    assert not {"moments zeroed", "moments rebuilt"} & names


def test_a_language_models_loss_is_read_by_token_and_cut_by_example():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1)).eval()
    ids, mask = torch.randint(9, (3, 6)), torch.arange(6) < torch.tensor([[6], [3], [4]])
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}
    with borrowed(tm.Learner(model, toys.adamw(model.parameters())), [batch]) as loop:
        whole, *parts = scorer_for(loop)(model.eval()).tolist()
    alone = [model(**{k: v[row, None] for k, v in batch.items()}).loss.item() for row in range(3)]
    assert whole == pytest.approx(model(**batch).loss.item(), rel=1e-5)
    assert sorted(parts) == pytest.approx(sorted(alone), rel=1e-5)


def test_every_carrier_of_the_learner_is_dropped_or_named():
    learner = toys.trained(model=lambda: toys.mlp(nn.Dropout()))
    model, (optimizer,) = learner.model, learner.optimizers
    parts = {"scheduler": schedules.StepLR(optimizer, 1, 0.5), "average": AveragedModel(model)}
    parts["scheduler"].last_epoch, optimizer.param_groups[0]["lr"] = 1, 0.05
    parts["average"].update_parameters(model)
    parts |= {"scaler": torch.amp.GradScaler("cpu", 4.0), "extras": {"queue": nn.Linear(1, 1)}}
    learner = tm.Learner(model, optimizer, accumulate=2, **parts)
    learner.accumulation.pending = 1
    (4 * toys.loss(model, toys.PROBE[0])).backward()
    result = tm.impact(learner, data, toys.PROBE, repeats=2)
    rows = result.verdicts.set_index("change")
    assert rows.loc[["schedule restarted", "gradients dropped", "rng lost"], "final"].all()
    assert "scaler reset" in rows.index and "No built-in change drops 'queue'" in text(result)
    assert rows.loc["average restarted", "effect"] == "unclear" and "metric=" in text(result)


@ENGINES
@pytest.mark.parametrize("reduce", [torch.mean, lambda rows: rows.square().mean().sqrt()])
def test_a_metric_stands_in_for_the_loss(engine, reduce):
    def metric(model, batch):
        return reduce(1 - model(batch[0]).softmax(1).gather(1, batch[1][:, None]))

    learner, batches = toys.trained(), toys.batches(2)
    options = {"changes": "optimizer reset", "metric": metric, "repeats": 1, "engine": engine}
    frame = tm.impact(learner, lambda rng: batches, toys.PROBE, **options).frame
    end, _ = twin.train((learner.model, learner.optimizers[0]), batches)
    expected = np.mean([metric(end, batch).item() for batch in toys.PROBE])
    assert frame["reference"].iloc[-1] == pytest.approx(expected, rel=1e-12)
    assert frame["excess_part_9"].notna().all()


def test_a_loss_that_changes_state_when_it_is_read_leaves_training_alone():
    def counting(model, batch):
        model.seen += 1
        return toys.loss(model, batch) * (1 + model.seen * model.training)

    ends = []
    for points in (1, 4):
        learner = toys.trained(loss=counting)
        learner.model.register_buffer("seen", torch.zeros(()))
        result = tm.impact(
            learner, data, toys.PROBE, changes="moments zeroed", points=points, repeats=1
        )
        assert len(result.frame) == points
        ends.append(result.frame["loss"].iloc[-1])
    assert ends[0] == ends[1]


@ENGINES
def test_a_change_that_diverges_is_harmful(engine):
    def broken(learner):
        slots(learner.optimizers[0], "momentum_buffer")[0].fill_(float("nan"))

    def strict(model, batch):  # it raises on what is not finite
        return nn.functional.binary_cross_entropy(
            model(batch[0]).sigmoid(), batch[0][:, 0, 0, :3].sigmoid()
        )

    learner = toys.trained(**({"loss": strict} if engine == "loop" else {}))
    result = tm.impact(learner, data, toys.PROBE, changes={"b": broken}, repeats=2, engine=engine)
    assert result.verdicts.loc[0, ["effect", "peak", "recovery"]].tolist() == [
        "harmful",
        np.inf,
        np.inf,
    ]
    assert "diverged in 2 repeats" in text(result) and "<img" in result.page().html()


def quadratic(first, second):
    """One weight near its optimum, under Adam with these moments."""
    learner = toys.scalar(loss=lambda model, batch: 1 + (model.w - batch[0]) ** 2 / 2)
    optimizer = torch.optim.Adam(learner.model.parameters(), lr=0.5)
    state = {"exp_avg": first, "exp_avg_sq": second, "step": 5000.0}
    optimizer.state[learner.model.w] = {n: torch.tensor(v).double() for n, v in state.items()}
    return tm.Learner(learner.model, optimizer, loss=learner.loss, predict=learner.predict)


def targets(rng, noise=0.01):
    return [(torch.tensor(c), torch.zeros(1)) for c in rng.normal(0, noise, 6)]


def test_the_finding_is_a_decision():
    names = ["optimizer reset", "first moment dropped", "moments zeroed"]
    result = tm.impact(
        quadratic(0.001, 1.0), targets, targets(np.random.default_rng(1)), changes=names, repeats=6
    )
    assert result.verdicts["effect"].tolist() == ["harmful", "harmless", "harmful"]
    assert "Keep the second moment. The first moment can go: that saves 25%" in text(result)
    assert result.recommendation == result.to_dict()["recommendation"] == "first moment dropped"


def test_harm_beside_an_interval_that_spans_zero_says_what_shows_it():
    shifts = iter([3.0, 4, 3000, 5, 4, 3] * 2)

    def moved(learner):
        learner.model.w.data += next(shifts)

    learner, probe = quadratic(0.0, 1e4), targets(np.random.default_rng(1))
    wide = tm.impact(learner, targets, probe, changes={"moved": moved}, repeats=6, margin=0.1)
    assert wide.verdicts["effect"][0] == "harmful" and wide.verdicts["low"][0] < 0
    assert "it is above the margin in 6 of 6 repeats" in text(wide)
    shifts = iter([3.0] * 12)
    narrow = tm.impact(learner, targets, probe, changes={"moved": moved}, repeats=6, margin=0.1)
    assert "ends at +4" in text(narrow) and "above the margin in" not in text(narrow)


def test_a_cost_within_the_margin_is_not_called_unmeasurable():
    probe, options = targets(np.random.default_rng(1)), {"changes": "first moment dropped"}
    learner = quadratic(-1.0, 1.0)
    learner.model.w.data -= 2  # the first moment points at the optimum
    result = tm.impact(learner, targets, probe, margin=10, repeats=3, **options)
    assert result.recommendation and "at a cost of at most" in text(result)


def test_an_unclear_answer_says_what_would_settle_it():
    learner, options = toys.trained(), {"changes": "optimizer reset", "margin": 0.05}
    unclear = tm.impact(learner, data, toys.PROBE, repeats=2, **options)
    assert unclear.verdicts["effect"][0] == "unclear" and "would settle it" in text(unclear)
    assert "at least 2 repeats" in text(tm.impact(learner, data, toys.PROBE, repeats=1, **options))


def test_a_spent_schedule_is_not_taken_for_harmlessness():
    learner = toys.trained()
    learner.optimizers[0].param_groups[0]["lr"] = 0.0
    with pytest.warns(tm.TrainmemWarning, match="learning rate is 0"):
        result = tm.impact(learner, data, toys.PROBE, changes="optimizer reset", repeats=2)
    assert result.verdicts["effect"][0] == "unclear" and result.recommendation is None


def test_only_a_change_that_seeds_a_generator_redraws_the_masks():
    learner = toys.trained(model=lambda: toys.mlp(nn.Dropout()))
    changes = {"seeds": lambda _: torch.manual_seed(5), "draws": lambda _: torch.rand(3)}
    result = tm.impact(
        learner, data, toys.PROBE, changes={**changes, "lost": "rng lost"}, repeats=2
    )
    seeds, draws, lost = result.verdicts["final"]
    assert seeds == lost != 0 == draws


def test_seeds_a_journal_and_a_checkpoint(tmp_path):
    def build(seed):
        learner = toys.trained(seed, optimizer=toys.adamw)
        file = tm.save_state(tmp_path / "state", learner)
        return tm.Learner.from_checkpoint(file, toys.mlp(), torch.optim.AdamW)

    measure = partial(tm.impact, data=data, probe=toys.PROBE, repeats=2, changes={"mine": narrowed})
    measure(build, seeds=1, out=tmp_path / "run")
    extended = measure(build, seeds=2, out=tmp_path / "run")
    assert extended.frame.equals(
        measure(partial(toys.trained, optimizer=toys.adamw), seeds=2).frame
    )
    assert set(extended.summary["unit"]) == {"seed"}
    with pytest.raises(tm.InputError, match="other numbers"):
        measure(build, seeds=2, out=tmp_path / "run", changes={"mine": replaced})


def test_snapshots_and_readings_do_not_grow_with_the_horizon(monkeypatch):
    captures, capture = [], LoopEngine.capture
    monkeypatch.setattr(
        LoopEngine, "capture", lambda *a, **k: captures.append(1) or capture(*a, **k)
    )
    counts = []
    for steps in (12, 40):
        options = {"changes": "optimizer reset", "repeats": 1, "points": 10}
        read = tm.impact(toys.trained(), partial(data, steps=steps), toys.PROBE, **options).summary
        assert len(set(read["step"])) == 10 and read["step"].iloc[[0, -1]].tolist() == [1, steps]
        counts.append(len(captures))
    assert counts[1] == 2 * counts[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": toys.PROBE}, "histories.batches"),
        ({"data": 3}, "give the Learner data="),
        ({"data": lambda rng: toys.batches(int(rng.integers(1, 99)))}, "same number"),
        ({"changes": [narrowed]}, "dict such as"),
        ({"metric": lambda model, batch: model(batch[0])}, "one number"),
        ({"margin": "1e-3"}, "margin must be a number"),
        ({"probe": [toys.PROBE[0][0]]}, "labelled batches"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(tm.InputError, match=message):
        tm.impact(toys.trained(), **{"data": data, "probe": toys.PROBE, "repeats": 2, **options})
