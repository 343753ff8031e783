"""Every kind of run that a release left unfinished continues, to the table of an unbroken run."""

import json
import zipfile
from pathlib import Path

import pandas as pd
import pytest
import torch
from results.released_runs import RUNS

import trainmem as tm

FIXTURES = sorted((Path(__file__).parent / "fixtures").glob("unfinished-*.zip"))
TORCH = "2.14.1"  # which wrote them


def cases():
    for fixture in FIXTURES:
        with zipfile.ZipFile(fixture) as archive:
            names = sorted({Path(name).parts[0] for name in archive.namelist()})
        for name in names:
            marks = [pytest.mark.slow] if "command" in name else []
            yield pytest.param(fixture, name, id=f"{fixture.stem}-{name}", marks=marks)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    results = {}

    def result(name):
        if name not in results:
            RUNS[name](folder := tmp_path_factory.mktemp(name))
            results[name] = tm.load(folder / "run")
        return results[name]

    return result


def unpacked(fixture, name, folder):
    with zipfile.ZipFile(fixture) as archive:
        archive.extractall(folder)
    journal = folder / name / "run" / "parts" / "journal.json"
    stored = json.loads(journal.read_text())
    version = str(torch.__version__)  # a folder is tied to it
    stored["identity"]["torch"] = version.partition("+")[0] if "study" in name else version
    journal.write_text(json.dumps(stored))
    return folder / name


@pytest.mark.parametrize(("fixture", "name"), list(cases()))
def test_an_unfinished_run_of_a_release_continues(tmp_path, unbroken, fixture, name):
    folder = unpacked(fixture, name, tmp_path)
    (part,) = folder.glob("run/parts/**/*.parquet")
    stored, bases = part.read_bytes(), set(folder.glob("run/bases/*"))
    RUNS[name](folder)
    continued = tm.load(folder / "run")
    assert part.read_bytes() == stored
    if name == "command-impact":  # a new folder would go to the script's end
        assert continued.frame.groupby("repeat").size().tolist() == [63] * 9
        assert continued.frame["excess"].notna().all() and continued.recommendation
        return
    whole = unbroken(name)
    if torch.__version__.startswith(TORCH):  # a base's name depends on it
        assert set(folder.glob("run/bases/*")) == bases
    expected = whole.frame.select_dtypes("number")
    numbers = continued.frame[list(expected)].fillna(expected)  # a release may lack a column
    pd.testing.assert_frame_equal(numbers, expected, check_dtype=False, rtol=1e-3, atol=1e-6)
    answers = [[finding.answer for finding in each.findings()] for each in (continued, whole)]
    assert answers[0] == answers[1]
