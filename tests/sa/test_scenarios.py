import json
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from trainmem import sa
from trainmem.cli import app
from trainmem.sa.scenarios import catalogue

# Predictions that have a closed form, in the order of the scenario's table.
KNOWN = {
    "classes": [1.5, 0.3, 3.25, 0.7],
    "imprint": [0.3, 7 / 8, 0.8, 1 / 8],
    "feedback": [0.4],
    "cycle": [1],
    "error-bar": [9, 1],
    "higher-order": [0.8, 0, 0.8],
    "gradient-gap": [2 / 15, -1 / 15, 0.2],
    "settling": [0, 0.1, 0.33616, 0.494235],
    "q-learning": [0.4, 1.2],
}
# Every caution of each scenario, in order. The others have none.
CAUTIONS = {
    **{name: ["share symbols"] for name in ("mixture", "echo", "imprint")},
    **{name: ["not the error bar"] for name in ("hidden", "error-bar")},
    "urn": ["continuum"],
    "replay": ["was estimated", "the log that the runs replay"],
    "splitting": ["classes change"],
    "bottleneck": ["spectral gap"],
    "wells": ["several attractors"],
    "divergence": ["diverged", "several attractors"],
}
SMALLER = {
    "replay": {"runs": 15, "steps": 1000},
    "estimators": {"steps": 500},
    "settling": {"steps": 500},
    "gradient-gap": {"steps": 2000},
}


@pytest.mark.parametrize("name", [entry["name"] for entry in catalogue()])
def test_observed_values_agree_with_predicted_ones(name):
    outcome = sa.scenario(name, **SMALLER.get(name, {}))
    table = outcome.frame.dropna()
    # Twice a 95% interval, since there are many; and a little for runs that are still arriving.
    agree = abs(table.observed - table.predicted) <= table.high - table.low + 0.005
    assert len(table) and agree.all() == (name != "bottleneck")
    expected = CAUTIONS.get(name, [])
    assert len(outcome.cautions) == len(expected), outcome.cautions
    assert all(part in text for part, text in zip(expected, outcome.cautions, strict=True))
    if name in KNOWN:
        np.testing.assert_allclose(table.predicted, KNOWN[name], atol=1e-5)
    assert len(str(outcome).splitlines()) <= 24
    assert outcome.plot().axes[0].has_data()


def test_the_command_writes_format_1(tmp_path):
    arguments = ["simulate", "echo", "--set", "copy=1", "--runs", "50", "--json"]
    found = json.loads(CliRunner().invoke(app, [*arguments, "--out", str(tmp_path)]).stdout)
    assert found == json.loads((tmp_path / "simulate.json").read_text())
    stored = json.loads((Path(__file__).parent / "format_1.json").read_text())
    assert found["checks"][1].keys() == stored.pop("checks")[0].keys()
    assert {key: found[key] for key in stored} == stored
    assert "In one of 3 places" in (tmp_path / "report.html").read_text()


def test_the_list():
    assert "elephant" in CliRunner().invoke(app, ["simulate"]).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["elefant"], "did you mean 'elephant'"),
        (["elephant", "--set", "q=1"], "choose from: p, runs"),
        (["elephant", "--set", "p=high"], "must be a number"),
        (["elephant", "--set", "p"], "NAME=VALUE"),
        (["elephant", "--runs", "0"], "at least 1"),
    ],
)
def test_mistakes(arguments, message):
    ran = CliRunner().invoke(app, ["simulate", *arguments])
    assert ran.exit_code == 2 and message in ran.stderr
