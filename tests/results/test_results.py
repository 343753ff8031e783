"""Every result prints, saves, loads, plots and reports."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import studies
import toys
from matplotlib.figure import Figure

import trainmem as tm
from trainmem.files import to_json
from trainmem.measure.runner.journal import opened

AWKWARD = "=<script>$x^$"
FIXTURES = Path(__file__).parent / "fixtures"


def named(rng):
    return dict(zip((AWKWARD, "_other"), toys.histories(rng), strict=False))


MEASUREMENTS = {
    "backflow": partial(tm.backflow, histories=toys.histories),
    "attribute": partial(tm.attribute, histories=toys.histories),
    "memory_curve": partial(tm.memory_curve, histories=toys.histories),
    "probe_sensitivity": partial(tm.probe_sensitivity, histories=toys.histories),
    "tomography": partial(tm.tomography, histories=named),
    "switch": partial(tm.switch, data=named, lr=0.1),
    "impact": partial(
        tm.impact, data=lambda rng: toys.histories(rng)[0], changes={AWKWARD: "optimizer reset"}
    ),
    "order_cost": partial(tm.order_cost, stream={AWKWARD: lambda rng: toys.histories(rng)[0]}),
}


def assert_fits_a_screen(result):
    lines = str(result).splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 100, result


@pytest.mark.parametrize(("seeds", "repeats"), [(2, 2), (1, 1)])
@pytest.mark.parametrize("name", MEASUREMENTS)
def test_a_round_trip(tmp_path, name, seeds, repeats):
    result = MEASUREMENTS[name](toys.trained, probe=toys.PROBE, seeds=seeds, repeats=repeats)
    loaded = tm.load(result.save(tmp_path))
    pd.testing.assert_frame_equal(loaded.summary, result.summary)
    assert str(loaded) == str(result) and "nan" not in str(result)
    assert_fits_a_screen(result)
    fields = json.loads(to_json(result.to_dict()))
    assert fields["measurement"] == name
    assert fields["findings"][-1]["question"] == "What this does not show." not in str(result)
    assert {"unit", "n", "mean", "low", "high"} <= set(pd.read_csv(tmp_path / "summary.csv"))
    figure = result.plot()
    assert figure._repr_png_().startswith(b"\x89PNG")
    mine, other = Figure().subplots(2)
    assert result.plot(ax=mine) is mine.figure and not (mine.figure.legends or other.has_data())
    assert mine.get_title("left") == figure.axes[0].get_title("left") and mine.has_data()
    page = (tmp_path / "report.html").read_text()
    assert (
        page.index('class="finding answer"')
        < page.index("<img")
        < page.index("<table")
        < page.index("<details>")
        < page.index("What this does not show")
        < page.index("Settings")
    )
    assert "<script" not in page and not re.search(r'(src|href)="(?!data:)', page)
    assert not re.search(r"(^|,)=", (tmp_path / "summary.csv").read_text(), re.MULTILINE)


@pytest.mark.parametrize("name", MEASUREMENTS)
def test_a_model_that_always_diverges_gets_no_verdict(tmp_path, name):
    learner = toys.trained()
    learner.loss = lambda model, batch: (
        toys.loss(model, batch) * (float("nan") if model.training else 1)
    )
    with pytest.warns(tm.TrainmemWarning, match="2 of 2 repeats failed"):
        result = MEASUREMENTS[name](learner, probe=toys.PROBE, repeats=2)
    assert "No verdict." in result.report(tmp_path).read_text() and "No verdict." in str(result)


@pytest.mark.parametrize("name", MEASUREMENTS)
def test_each_kind_can_be_compared(name):
    def measured(optimizer):
        return MEASUREMENTS[name](toys.trained(optimizer=optimizer), probe=toys.PROBE, repeats=2)

    both = tm.compare({"sgd": (first := measured(toys.momentum)), AWKWARD: measured(toys.adamw)})
    assert both.summary.query("result == 'sgd'")["mean"].equals(first.summary["mean"])
    assert both.contrasts["paired"].all() and both.contrasts["mean"].abs().max() > 0
    assert "nan" not in str(both) and json.loads(to_json(both.to_dict()))["measurement"] == name
    assert_fits_a_screen(both)
    assert both.plot(ax=(mine := Figure().subplots())) is mine.figure and mine.has_data()


def test_the_plot_has_one_dot_for_each_seed():
    result = tm.backflow(toys.trained, toys.histories, toys.PROBE, seeds=3, repeats=2)
    dots = result.plot().axes[0].collections[0].get_offsets()[:, 0]
    assert dots.tolist() == pytest.approx(
        toys.values(result, "delta", condition="carry").reshape(3, 2).mean(1)
    )
    assert "&lt;img" in result._repr_html_()


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(FIXTURES / "run-1", tmp_path / "run"))


@pytest.mark.parametrize("name", ["run-1", "study-1"])
def test_stored_runs_of_each_format_open(name):
    stored, now = pd.read_csv(FIXTURES / name / "summary.csv"), tm.load(FIXTURES / name).summary
    pd.testing.assert_frame_equal(now[stored.columns], stored, check_dtype=False)


def test_the_stored_journal_opens(folder):
    identity = json.loads((folder / "parts" / "journal.json").read_text())["identity"]
    with opened(folder, identity) as journal:
        frames = [part.frame for part in journal.parts()]
    assert pd.concat(frames, ignore_index=True).equals(tm.load(folder).frame)
    assert journal.notes["engine"]["name"] == "loop"


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("measurements.parquet", lambda content: content[:-50], "truncated"),
        ("manifest.json", lambda content: content[:-50], "truncated"),
        ("manifest.json", lambda content: b'{"name": "app"}', "not written by trainmem"),
        (
            "manifest.json",
            lambda content: content.replace(b'_version": 1', b'_version": 2'),
            "upgrade trainmem",
        ),
    ],
)
def test_a_damaged_or_newer_folder_gets_a_clear_message(folder, file, change, message):
    (folder / file).write_bytes(change((folder / file).read_bytes()))
    assert message in studies.refused(studies.trainmem("report", folder))


def test_another_interval_by_name(folder):
    printed = studies.succeeded(
        studies.trainmem("report", folder, "--interval", "pooled-bootstrap", "--json")
    )
    assert {row["unit"] for row in printed["summary"]} == {"repeat"}


def test_saving_destroys_nothing_that_is_not_a_saved_result(folder, tmp_path):
    result = tm.load(folder)
    (tmp_path / "summary.csv").write_text("mine")
    for place in (tmp_path, folder):
        with pytest.raises(tm.InputError, match="another folder"):
            result.save(place)
    assert (tmp_path / "summary.csv").read_text() == "mine"
    assert tm.load(result.save(result.save(tmp_path / "twice"))).frame.equals(result.frame)
