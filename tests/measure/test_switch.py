"""The phase switch: losses against a plain loop, and advice where the right answer is known."""

import copy
import re

import numpy as np
import pytest
import torch
import toys

import trainmem as tm


def test_each_choice_matches_a_plain_loop():
    learner = toys.trained(optimizer=toys.adamw)
    (optimizer,) = learner.optimizers
    data, old = toys.batches(6, seed=5), toys.batches(1, seed=6)
    start = copy.deepcopy((learner.model, optimizer))
    learner.schedulers = [
        torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, total_steps=2, cycle_momentum=False)
    ]
    result = tm.switch(
        learner,
        lambda rng: data,
        toys.PROBE,
        old_probe=old,
        lr=0.05,
        schedule=lambda step: 0.9**step,
        warmup=3,
        repeats=1,
    )
    assert result.frame["choice"].nunique() == 5
    for choice in result.frame["choice"].unique():
        model, optimizer = copy.deepcopy(start)
        if choice == "reset first moment":
            for state in optimizer.state.values():
                state["exp_avg"].zero_()
        elif choice.startswith("reset"):
            optimizer = toys.adamw(model.parameters())
        for step, batch in enumerate(data):
            ramp = min(1, (step + 1) / 3) if "warm-up" in choice else 1
            optimizer.param_groups[0]["lr"] = 0.05 * 0.9**step * ramp
            toys.step(model, optimizer, batch)
        for task, probe in (("new", toys.PROBE), ("old", old)):
            expected = np.mean([toys.loss(model, batch).item() for batch in probe])
            assert toys.line(result.summary, task=task, choice=choice)["mean"] == pytest.approx(
                expected
            )


def target(c):
    return torch.tensor(float(c), dtype=torch.float64), torch.zeros(1)


def advice(velocity, old=None, noise=0.01, data=None, **options):
    """One weight at 0, moving at `velocity`, has to go to 1."""
    learner = toys.scalar(loss=lambda model, batch: (model.w - batch[0]) ** 2 / 2)
    learner.optimizers[0].state[learner.model.w]["momentum_buffer"] = torch.tensor(
        -velocity
    ).double()
    data = data or (lambda rng: [target(c) for c in rng.normal(1, noise, 4)])
    old_probe = None if old is None else [target(old)]
    return tm.switch(learner, data, [target(1)], old_probe=old_probe, lr=0.02, **options)


def test_momentum_in_the_wrong_direction_is_reset():
    result = advice(-5.0)
    assert result.recommendation == "reset" and "Ruled out: keep" in str(result)


def test_momentum_in_the_right_direction_is_kept():
    assert advice(5.0).recommendation == "keep"


def test_differences_inside_the_margin():
    assert advice(0.01, margin=0.2).recommendation == "no practical difference"


def test_a_gain_that_costs_the_old_task_is_a_trade_off():
    assert advice(5.0, old=-1).recommendation == "trade-off"


@pytest.mark.parametrize("options", [{"noise": 30, "repeats": 3}, {"repeats": 1}])
def test_no_advice_without_an_interval_that_supports_it(options):
    assert advice(1.0, **options).recommendation == "cannot tell"


def test_the_verdicts_are_those_of_impact_and_an_open_one_says_what_would_settle_it():
    effects = advice(-5.0, margin=None).contrasts.set_index(["choice", "against"])["effect"]
    assert (effects["keep", "reset"], effects["reset", "keep"]) == ("harmful", "harmless")
    open_one = advice(0.0, noise=3, repeats=3)
    assert open_one.recommendation == "cannot tell"
    assert re.search(r"about \d+ repeats would settle it", " ".join(str(open_one).split()))


def test_an_open_answer_names_a_choice_that_is_already_safe():
    result = advice(1.0, noise=0.5, margin=0.054)  # the worst choice loses about that much
    detail = result.findings()[0].detail
    assert result.recommendation == "cannot tell"
    assert "keep is safe: no other choice is better by 0.054" in detail
    unsafe = advice(0.0, noise=3, repeats=3).findings()[0].detail
    assert "keep has the lowest mean loss" in unsafe and "is safe" not in unsafe


def test_curriculum_orders():
    def orders(rng):
        early, late = ([target(c + rng.normal(0, 0.01))] * 10 for c in (4, -2))
        return {"=good first": early + late, "good last": late + early}

    result = advice(0.0, data=orders)
    best = result.summary.sort_values("mean")["choice"].iloc[0]
    assert result.recommendation == best and set(result.frame["choice"]) == {
        "=good first",
        "good last",
    }


def test_a_probe_without_labels_is_refused():
    with pytest.raises(tm.InputError, match="labelled batches"):
        tm.switch(toys.trained(), lambda rng: toys.PROBE, [toys.PROBE[0][0]], lr=0.1)


def test_the_probes_sampling_error_enters_the_decision():
    def decided(targets):
        learner = toys.scalar(
            loss=lambda model, batch: ((model.w - batch[0]) ** 2).mean() / 2,
            predict=lambda model, batch: model.w.expand(len(batch[0]), 1),
            outputs="values",
        )
        learner.optimizers[0].state[learner.model.w]["momentum_buffer"] = torch.tensor(
            -5.0
        ).double()
        data = [(torch.ones(2),)] * 4
        return tm.switch(learner, lambda rng: data, [(targets,)], lr=0.02, repeats=2, points=1)

    spread = torch.linspace(-1, 1, 32).double()  # every probe has the mean 1
    assert decided(1 + 0.1 * spread).recommendation == "keep"
    assert decided(1 + 20 * spread).recommendation == "cannot tell"
    assert "for these probe rows only" in " ".join(str(advice(5.0, repeats=2)).split())


@pytest.mark.parametrize("option", ["lr", "margin"])
def test_a_number_given_as_text_is_named(option):
    with pytest.raises(tm.InputError, match=f"{option} must be a number, not '1e-3'"):
        tm.switch(toys.trained(), toys.histories, toys.PROBE, **{"lr": 0.1, option: "1e-3"})
