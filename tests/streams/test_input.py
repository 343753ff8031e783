import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from streams.known_chains import pairs, read, saved

import trainmem as tm

ROWS = ["a,0,NA", "a,1,01", "a,2,None", "a,3,NA", "b,0,01", "b,1,01", "b,2,NA"]
CLEAN = "\n".join(["run,t,state", *ROWS]) + "\n"
COUNTS = {("NA", "01"): 1, ("01", "None"): 1, ("None", "NA"): 1, ("01", "01"): 1, ("01", "NA"): 1}


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\n\n"),
        CLEAN.replace("\n", "\n,,\n  \n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("run,t,state", "Run,T,STATE"),
        "Weather, by day\n\n" + CLEAN,
        "Weather,,\n,,\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        "\n".join(", ".join(f'"{cell}"' for cell in row.split(",")) for row in CLEAN.split()),
        "\n".join(["run,t,state", *ROWS[::-1]]),
    ],
)
def test_ordinary_forms_of_a_csv_file(tmp_path, text):
    assert pairs(read(saved(tmp_path, text), group="run", time="t")) == COUNTS


def test_every_kind_of_input_gives_the_same_counts(tmp_path):
    frame = pd.DataFrame([row.split(",") for row in ROWS], columns=["run", "t", "state"])
    frame.to_parquet(tmp_path / "log.parquet")
    frame.to_json(tmp_path / "log.jsonl", orient="records", lines=True)
    np.save(tmp_path / "log.npy", np.rec.fromarrays(frame.to_numpy(dtype=str).T, names=list(frame)))
    files = [tmp_path / f"log.{suffix}" for suffix in ("parquet", "jsonl", "npy")]
    for data in (frame, frame.astype("category"), frame.to_dict("list"), *files):
        assert pairs(read(data, group="run", time="t")) == COUNTS
    assert pairs(read([["NA", "01", "None", "NA"], [], np.array(["01", "01", "NA"])])) == COUNTS
    assert pairs(read(np.array([[2, 10], [10, 10]]))) == {("2", "10"): 1, ("10", "10"): 1}


def test_a_missing_value_breaks_the_sequence_and_is_counted(tmp_path):
    for log in (
        read([1, 2, None, 1, np.nan, 2, 2]),
        read(saved(tmp_path, "t,state\n0,1\n1,2\n2,\n3,1\n4, \n5,2\n6,2\n")),
        read(saved(tmp_path, 'state\n1\n2\n""\n1\nNA\n2\n\n2\n'), missing=["NA"]),
    ):
        assert (pairs(log), log.missing) == ({("1", "2"): 1, ("2", "2"): 1}, 2)


def test_json_lines_as_python_writes_them(tmp_path):
    lines = ['{"state": 1, "loss": NaN}', '{"state": "1", "loss": "n/a"}', "", '{"state": NaN}']
    log = read(saved(tmp_path, "\n".join(lines), "log.jsonl"))
    assert (pairs(log), log.missing) == ({("1", "1"): 1}, 1)
    with pytest.raises(tm.InputError, match="Line 2"):
        read(saved(tmp_path, '{"state": 1}\nstate: 2', "log.jsonl"))


def test_labels_that_look_alike_are_merged_or_pointed_out():
    assert read(["é x", "e\u0301\xa0x"]).labels == ["é x"]
    assert "different states" in read(["rain", "RAIN"]).cautions[0]


def test_bins_and_several_columns(tmp_path):
    path = saved(tmp_path, "kind;size\na;0,5\nb;1,5\na;2,5\na;NA\nb;3,5\n")
    log = read(path, ("kind", "size"), bins=2)
    assert [log.labels[state] for state in log.states] == [
        "a | ≤ 1.5",
        "b | ≤ 1.5",
        "a | > 1.5",
        "b | > 1.5",
    ]
    assert (log.values.tolist(), log.missing) == ([0.5, 1.5, 2.5, 3.5], 1)
    assert read(path, ("size",), bins=[1, 3]).labels == ["≤ 1", "(1, 3]", "> 3"]
    assert read([0, 1, 1, 1, 1, 1], bins=4).labels == ["≤ 0", "> 0"]


def test_times_sort_as_numbers_or_dates(tmp_path):
    for late, early in (
        ("10", "9"),
        ("1e1", "9.5"),
        ("2024-01-01T01:00Z", "2024-01-01T02:00+03:00"),
    ):
        path = saved(tmp_path, f"t,state\n{late},b\n{early},a\n")
        assert pairs(read(path, time="t")) == {("a", "b"): 1}


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        ("t,state\n", {}, "no rows|no values"),
        ("a\nb\na\n", {}, "looks like data"),
        ("My log\nlabel\na\na\n", {}, "could be the header"),
        ("t,label\n0,a\n", {}, "--column: t, label"),
        ("state,state\na,b\n", {}, "2 columns named"),
        ("t,state\n0,a\n1,b\n2,a,c\n", {}, "'2,a,c' has 3"),
        (CLEAN.encode("utf-16"), {}, "UTF-8"),
        ("state\né\n".encode("cp1252"), {}, "UTF-8"),
        ("t,state\n01/02/2024,a\n", {"time": "t"}, "ISO date"),
        ("t,state\n1,a\n,b\n", {"time": "t"}, "row 2"),
        ("run,state\n1,a\n,b\n", {"group": "run"}, "row 2"),
        ("d,state\nmaybe,a\n", {"done": "d"}, "'maybe'"),
        ('state\n"1,234"\n"2,500"\n', {"bins": 2}, "decimals or thousands"),
        ("state\n1\nhigh\n", {"bins": 2}, "'high'"),
    ],
)
def test_doubtful_files_get_a_message(tmp_path, content, options, message):
    with pytest.raises(tm.InputError, match=message):
        tm.stream(saved(tmp_path, content), **options)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"a": np.linspace(0, 1, 300), "b": [0] * 300}, {"column": ["a", "b"]}, "--bins"),
        ([0.5, 1], {"numeric": True, "bins": 2}, "leave out --bins"),
        ([None, None], {"numeric": True}, "no values"),
        (np.arange(5000), {}, "ids"),
        ([f"user {n}" for n in range(100)], {}, "ids"),
        (np.broadcast_to(0, 60_000_000), {}, "limit is 50,000,000"),
        ([0, 1], {"order": 9}, "limit is 8"),
        (np.random.default_rng(0).integers(20, size=9000), {"order": 3}, "2,000 histories"),
        ([0, 1], {"group": "run"}, "no column"),
        ([0.5, 1], {"bins": [2, 1]}, "rise"),
        ([None, None], {}, "no values"),
        ([], {}, "no values"),
        ("absent.csv", {}, "no file"),
    ],
)
def test_limits_and_advice(data, options, message):
    with pytest.raises(tm.InputError, match=message):
        tm.stream(data, **options)


def test_an_array_of_either_byte_order(tmp_path):
    for kind in ("<i4", ">i4", ">f8", [("state", ">i4")]):
        np.save(tmp_path / "log.npy", np.array([2, 10, 10]).astype(kind))
        for data in (tmp_path / "log.npy", np.load(tmp_path / "log.npy")):
            assert pairs(read(data)) == {("2", "10"): 1, ("10", "10"): 1}


def test_a_pickled_array_is_never_loaded(tmp_path):
    np.save(tmp_path / "log.npy", np.array([[0, 1], [1]], dtype=object))
    with pytest.raises(tm.InputError, match="pickled"):
        tm.stream(tmp_path / "log.npy")


def test_an_unused_column_of_runs_is_pointed_out(tmp_path):
    assert "--group" in read(saved(tmp_path, CLEAN)).cautions[0]


def test_streams_and_sa_leave_torch_alone():
    code = (
        "import sys, trainmem as tm; tm.stream([0, 1]); tm.sa.markov; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
