import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from typer.testing import CliRunner

import trainmem as tm
from trainmem.cli import app
from trainmem.streams.numeric.summary import summarise


def ar(keep, steps, rng, runs=1):
    """AR(1) with variance 1."""
    fresh = rng.normal(size=(runs, steps + 500)) * np.sqrt(1 - keep**2)
    return lfilter([1], [1, -keep], fresh)[:, 500:]


def answers(result):
    return [finding.answer for finding in result.findings]


@pytest.mark.parametrize("keep", [-0.5, 0, 0.5, 0.9])
def test_an_autoregression_has_its_closed_form(keep):
    result = tm.stream(3 + ar(keep, 2000, np.random.default_rng(0), runs=20))
    time = (1 + keep) / (1 - keep)
    assert result.autocorrelation_time == pytest.approx(time, rel=0.12)
    assert result.effective_sample_size == pytest.approx(40_000 / time, rel=0.12)
    assert result.error == pytest.approx(np.sqrt(time / 40_000), rel=0.07)
    assert result.low < 3 < result.high and not result.trend.found


def test_the_error_agrees_with_newey_and_west_in_statsmodels():
    from statsmodels.regression.linear_model import OLS

    values = lfilter([1, 0.6], [1, -0.5, -0.3], np.random.default_rng(0).normal(size=40_000))
    fit = OLS(values, np.ones(len(values))).fit(cov_type="HAC", cov_kwds={"maxlags": 150})
    assert tm.stream(values).error == pytest.approx(fit.bse[0], rel=0.1)


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: ar(0.9, 500, rng),
        lambda rng: ar(0, 2000, rng) + 0.3 * ar(0.97, 2000, rng),
        lambda rng: ar(0.5, 100, rng, runs=4) + rng.normal(size=(4, 1)),
    ],
    ids=["sticky", "faint slow memory", "runs at their own levels"],
)
def test_coverage_and_false_trends(draw):
    rng = np.random.default_rng(0)
    found = [summarise(list(draw(rng))) for _ in range(120)]
    hits = [each.low <= 0 <= each.high for each in found if np.isfinite(each.low)]
    assert len(hits) > 100 and 0.9 <= np.mean(hits) < 1
    assert np.mean([each.trend.found for each in found]) <= 0.08


def test_a_loss_that_levels_off_is_averaged_where_it_is_level():
    loss = 2 * np.exp(-np.arange(3000) / 100) + 0.3 + 0.05 * ar(0.5, 3000, np.random.default_rng(0))
    result = tm.stream(loss)
    assert answers(result)[0] == "Yes: it falls." and result.steady_share == 0.5
    assert result.low < 0.3 < result.high < 0.31
    assert result.autocorrelation_time == pytest.approx(3, rel=0.3)
    assert answers(tm.stream(loss[:, ::-1]))[0] == "Yes: it rises."
    assert [len(figure.axes[0].lines) for figure, _ in result.sections()[0].figures] == [2, 2]


@pytest.mark.parametrize(
    ("values", "trend"),
    [
        (np.linspace(1, 0, 300), "Yes: it falls."),
        (np.random.default_rng(0).normal(size=30), "Cannot tell."),
        (np.full(200, 0.1), "None was found."),
        (np.random.default_rng(0).normal(size=8).repeat(25), "Cannot tell."),
    ],
    ids=["still falling", "short", "constant", "slow"],
)
def test_no_error_bar_is_made_up(values, trend):
    result = tm.stream(values, numeric=True)
    assert answers(result) == [trend, "Cannot tell.", "Cannot tell."]
    assert np.isnan([result.low, result.effective_sample_size]).all() and result.page().html()


def test_a_spike_and_missing_values_are_pointed_out():
    values = np.random.default_rng(0).normal(size=500)
    values[[100, 200, 300]] = 80, np.nan, np.inf
    missing, spike = tm.stream(values).cautions
    assert "infinite in 2 rows" in missing and "One value, 80," in spike
    with pytest.raises(tm.InputError, match="holds '#DIV/0!'"):
        tm.stream([*map(str, values[:50]), "#DIV/0!"])


def test_plots_share_a_figure():
    from matplotlib.figure import Figure

    figure, values = Figure(), np.random.default_rng(0).normal(size=100)
    results = tm.stream(values), tm.stream(values > 0, max_order=2)
    for result, ax in zip(results, figure.subplots(2), strict=True):
        assert result.plot(ax=ax) is figure and len(ax.get_legend().texts) == 1


def test_a_file_as_a_logger_writes_it(tmp_path):
    rewards = np.random.default_rng(0).integers(900, size=(2, 100))
    rows = [
        {"run": run, "step": step, **metric}
        for step in reversed(range(100))
        for run in (0, 1)
        for metric in ({"lr": 0.1}, {"reward": rewards[run, step]})
    ]
    pd.DataFrame(rows).to_csv(tmp_path / "log.csv", index=False, sep=";", decimal=",")
    words = f"stream {tmp_path}/log.csv --column reward --numeric --group run --time step --json"
    for _ in range(2):  # the second replaces the files of the first
        found = json.loads(CliRunner().invoke(app, [*words.split(), "--out", str(tmp_path)]).stdout)
    clean = tm.stream(rewards, numeric=True).to_dict()
    assert (found["rows_read"], found["findings"]) == (400, clean["findings"])
    stored = json.loads(Path(__file__).with_name("format_1_numeric.json").read_text())
    assert {key: found[key] for key in stored} == stored


def test_a_record_is_read_as_the_run_stands_after_a_resume(tmp_path):
    import torch

    model, losses = torch.nn.Linear(1, 1), np.random.default_rng(0).random(80)
    for first, values in ((0, [*losses[:50], *[9.5] * 10]), (50, losses[50:])):
        recorder = tm.Recorder(tmp_path, model, torch.optim.SGD(model.parameters()))
        for step, loss in enumerate(values, start=first):
            recorder.log(step, loss=loss)
    for path in (tmp_path, tmp_path / "steps.jsonl"):
        series = tm.stream(path, column="loss").series
        np.testing.assert_array_equal(series.runs, [losses])
        assert series.left_out == {"replaced by a resume": 10}
    with pytest.raises(tm.InputError, match="not a Recorder's"):
        tm.stream(tmp_path.parent)
