import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from streams.known_chains import KINDS, coins, lag_copy, walk
from typer.testing import CliRunner

import trainmem as tm
from trainmem.cli import app


def answers(result):
    return {finding.question: finding.answer for finding in result.findings}


@pytest.mark.parametrize(
    ("name", "options", "counts", "statistic", "df"),
    [
        ("alofi_rain", {}, "362 126 60 136 90 68 50 79 124", 26.096, 12),
        (
            "preproglucacon",
            {},
            "185 74 86 171 101 41 6 115 69 45 34 78 161 103 100 202",
            52.8378,
            36,
        ),
        ("holson", {"group": "sequence"}, "6562 379 9 289 1020 219 6 174 1342", 1573.349, 12),
    ],
)
def test_reference_values(shared, name, options, counts, statistic, df):
    result = tm.stream(shared / "data/sequences" / f"{name}.csv", time="t", max_order=2, **options)
    assert result.mimic.counts.ravel().tolist() == list(map(int, counts.split()))
    assert (result.order_test.statistic, result.order_test.df) == (
        pytest.approx(statistic, abs=5e-4),
        df,
    )
    if name == "alofi_rain":
        assert result.order_test.p == pytest.approx(0.0104, abs=5e-5)
        distribution = result.to_dict()["classes"][0]["stationary"]
        assert distribution == pytest.approx([0.5008871, 0.2693656, 0.2297473], abs=1e-7)
    if name == "holson":
        assert (np.ptp(result.log.states.reshape(1000, 11), axis=1) == 0).sum() == 608


def test_seattle_weather_drifts(shared):
    result = tm.stream(shared / "data/sequences/seattle_weather.csv", time="date")
    assert result.drift.p <= 0.01
    drizzle = np.split(result.log.states == result.states.index("drizzle"), [366, 731, 1096])
    assert [year.sum() for year in drizzle] == [31, 15, 0, 7]


def test_order_is_estimated():
    rng = np.random.default_rng(0)
    lag_three = coins([0.1] * 3, 400, rng).cumsum(axis=1).T.ravel() % 2
    streams = [
        rng.integers(3, size=1200),
        walk(KINDS["sticky"](rng), 1, 3000, rng),
        lag_copy(1, 800, rng),
        lag_three,
    ]
    assert [tm.stream(data).order for data in streams] == [0, 1, 2, 3]


def test_a_second_order_mimic_recovers_the_kernel_and_the_mixing_time():
    result = tm.stream(lag_copy(40, 1000, np.random.default_rng(0)), order=2, max_order=3)
    assert result.transition_matrix == pytest.approx(0.5, abs=0.03)
    table = result.mimic.frame().set_index(["from", "to"])
    assert table.loc["0 → 1", "0"]["probability"] == pytest.approx(0.9, abs=0.01)
    assert result.mimic.chain.classes[0].spectral_gap == pytest.approx(1 - 0.894427, abs=0.01)
    assert len(result.components) == 1


def test_a_mixture_is_split_into_its_components():
    result = tm.stream(coins([0.1, 0.9] * 10, 300, np.random.default_rng(0)))
    assert result.transition_matrix == pytest.approx(
        np.array([[0.82, 0.18], [0.18, 0.82]]), abs=0.02
    )
    assert [part.groups for part in result.components] == [
        list(map(str, range(i, 20, 2))) for i in (0, 1)
    ]
    assert [part.stationary[1] for part in result.components] == pytest.approx([0.1, 0.9], abs=0.02)
    assert result.order_within_runs == 0
    assert result.error_bars[0].unit == "run"


@pytest.mark.parametrize(("runs", "steps"), [(15, 60), (100, 40), (40, 300)])
def test_a_continuum_gets_no_clusters(runs, steps):
    rng = np.random.default_rng(0)
    result = tm.stream(coins(rng.random(runs), steps, rng), max_order=2)
    assert result.components == []
    assert "continuum" in str(result)


def test_two_repeated_bits_make_three_components():
    result = tm.stream(np.tile([[0, 0], [0, 1], [1, 0], [1, 1]], (5, 30)), max_order=2)
    found = [(len(part.groups), part.stationary[1]) for part in result.components]
    assert found == [(5, 0), (10, 0.5), (5, 1)]
    assert not result.spread


def test_runs_of_one_kernel_in_different_classes():
    matrix = [[0.5, 0.15, 0.35, 0], [0, 1, 0, 0], [0, 0, 0, 1], [0, 0, 1, 0]]
    found = tm.stream(
        walk(matrix, 300, 20, np.random.default_rng(1), start=0), max_order=2
    ).to_dict()
    assert [(c["states"], c["period"]) for c in found["classes"]] == [(["1"], 1), (["2", "3"], 2)]
    assert found["transient"] == ["0"]
    assert found["absorption"]["0"] == pytest.approx([0.3, 0.7], abs=0.06)
    assert sorted(part["stationary"] for part in found["components"]) == [
        [0, 0, 0.5, 0.5],
        [0, 1, 0, 0],
    ]


def test_a_policy_with_memory_is_not_blamed_on_the_environment():
    rng = np.random.default_rng(0)
    actions = walk([[0.95, 0.05], [0.05, 0.95]], 1, 3000, rng)[0]
    moves = np.where(rng.random(3000) < 0.85, 2 * actions - 1, 0)
    log = pd.DataFrame({"state": np.append(0, moves.cumsum()[:-1]) % 3, "a": actions})
    assert tm.stream(log).order >= 2
    judged = tm.stream(log, action="a")
    assert judged.order == 1
    assert answers(judged)["Does the policy add memory?"] == "Yes."
    assert judged.to_dict()["actions"]["transition_matrices"]["1"][0] == pytest.approx(
        [0.15, 0.85, 0], abs=0.04
    )


def test_sorted_labels_drift_though_their_kernel_is_constant():
    result = tm.stream(np.repeat(range(10), 100), max_order=2)
    assert answers(result)["Does it drift?"] == "Yes, through transient states."


def test_done_marks_true_ends():
    episodes = pd.DataFrame({"state": list("abWabWabWaL" * 10), "done": list("00100100101" * 10)})
    found = tm.stream(episodes, done="done").to_dict()
    assert [closed["states"] for closed in found["classes"]] == [["L"], ["W"]]
    assert found["absorption"]["a"] == pytest.approx([0.25, 0.75])
    # Here the last row is the state that the episode ended from, which it need not do.
    found = tm.stream({"state": list("aaaa" * 20), "done": [0, 0, 0, 1] * 20}, done="done")
    assert found.states == ["a", "(end)"]
    assert found.transition_matrix.tolist() == [[0.75, 0.25], [0, 1]]


@pytest.mark.parametrize("data", [["a"], list("abca"), [["a"], ["b"]], list("ab" * 10)])
def test_too_little_data_cannot_tell(data, tmp_path):
    result = tm.stream(data)
    assert set(answers(result).values()) == {"Cannot tell."}
    assert result.order is None
    assert "Cannot tell" in result.report(tmp_path / "page.html").read_text()


def test_the_command_writes_format_1_and_keeps_labels_as_text(tmp_path):
    labels = ["<b>x</b>", "$y$", "$y$"] * 30
    pd.DataFrame({"run": np.arange(90) // 45, "state": labels}).to_csv(tmp_path / "log.csv")
    arguments = ["stream", str(tmp_path / "log.csv"), "--group", "run", "--json"]
    ran = CliRunner().invoke(app, [*arguments, "--out", str(tmp_path)])
    found = json.loads(ran.stdout)
    assert found == json.loads((tmp_path / "stream.json").read_text())
    stored = json.loads((Path(__file__).parent / "format_1.json").read_text())
    assert {key: found[key] for key in stored} == stored
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;x" in page and "<b>x" not in page


def test_a_mistake_is_one_sentence_and_status_2(tmp_path):
    (tmp_path / "log.csv").write_text("t,state\n0,a\n")
    ran = CliRunner().invoke(app, ["stream", str(tmp_path / "log.csv"), "--column", "stat"])
    assert (ran.exit_code, ran.stdout) == (2, "")
    assert "did you mean 'state'" in ran.stderr


def test_one_long_stay_is_no_proof_of_drift_and_gives_no_error_bar():
    result = tm.stream(["a"] * 130 + ["b"] * 170, max_order=2)
    assert answers(result)["Does it drift?"] == "Cannot tell."
    assert np.isnan([bar.low for bar in result.error_bars]).tolist() == [True, True]
    assert "less than once in 56 steps" in result.findings[3].detail


def test_drift_from_episode_to_episode():
    rng = np.random.default_rng(0)
    states = coins(np.linspace(0.2, 0.8, 80), 10, rng).ravel()
    log = {"state": states, "episode": np.arange(800) // 10, "done": np.arange(800) % 10 == 9}
    drift = tm.stream(log, group="episode", done="done", max_order=2).drift
    assert drift.p <= 0.01 and drift.across_episodes


def test_memory_in_bins_is_not_claimed_for_the_numbers():
    series = lfilter([1], [1, -0.9], np.random.default_rng(0).normal(size=3000))
    memory = tm.stream(series, bins=4, max_order=2).findings[0]
    assert "the bins remember" in memory.answer and "binning a Markov series" in memory.detail


def test_runs_that_have_not_settled_are_no_place_to_end():
    runs = [list("s" * n + end * (12 - n)) for n in (1, 2, 3, 4, 6, 8) for end in "LR"]
    finding = tm.stream([*runs, list("sss")], max_order=2).findings[1]
    assert "2 different places" in finding.answer and "1 more run reached no" in finding.detail
