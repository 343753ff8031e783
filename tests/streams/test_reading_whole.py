"""A log is read whole, or refused with the cause, and every row is accounted for."""

import base64
import bz2
import gzip
import json
import re

import numpy as np
import pandas as pd
import pytest
from streams.known_chains import pairs, read, saved

import trainmem as tm
from trainmem.streams import resampling

LABELS = np.random.default_rng(3).choice(["cat", "dog", "owl"], 260).tolist()
CLEAN = pairs(read(LABELS))
OBJECTS = [{"step": step, "state": label} for step, label in enumerate(LABELS)]


def text(header="step,state,note", row="{0},{1},-", **odd):
    rows = (odd.get(f"at{n}", row).format(n, label) for n, label in enumerate(LABELS))
    return "\n".join([header, *rows]) + "\n"


@pytest.mark.parametrize(
    ("name", "content", "left_out"),
    [
        ("log.csv.gz", gzip.compress(text().encode()), {}),
        ("log.jsonl.bz2", bz2.compress("\n".join(map(json.dumps, OBJECTS)).encode()), {}),
        ("log.csv", text(at2="{0},{1}," + "x" * 200_000), {}),
        ("log.csv", text(at5='{0},{1},"two\nlines, or so"', at9='{0},{1},5" disk'), {}),
        ("log.csv", text(at70="\ufeffstep,state,note\n{0},{1},-"), {"repeating the header": 1}),
        ("log.csv", "My run\n" + text(), {"above the header": 1}),
        ("log.txt", text("step state", "{0} {1}"), {}),
        ("log.txt", text("# step   state", "{0:5}   {1:6}"), {}),
        ("log.json", json.dumps({"epoch": 1, "history": OBJECTS}, indent=1), {}),
        ("log.json", json.dumps({"step": list(range(260)), "state": LABELS}), {}),
        ("log.json", "\n".join(map(json.dumps, OBJECTS)), {}),
        (
            "log.csv",
            text(row="{0},,a\n{0},{1},\n{0},,b"),
            {"merged with another row of the same step": 520},
        ),
    ],
    ids=lambda given: given if isinstance(given, str) and len(given) < 20 else "",
)
def test_ordinary_logs_read_as_the_clean_one(tmp_path, name, content, left_out):
    log = read(saved(tmp_path, content, name), time="step")
    assert (pairs(log), log.left_out) == (CLEAN, left_out)
    assert log.rows_read == 260 + sum(left_out.values())


def test_a_workbook(tmp_path):
    with pd.ExcelWriter(tmp_path / "log.xlsx") as book:
        pd.DataFrame(OBJECTS).to_excel(book, sheet_name="log", startrow=2)
        pd.DataFrame({"note": ["x"]}).to_excel(book, sheet_name="notes")
    log = read(tmp_path / "log.xlsx", time="step")
    assert pairs(log) == CLEAN and "not 'notes'" in log.cautions[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("log.csv", text(at50='{0},{1},"oh'), "quote opens on line 52"),
        ("log.csv", text(at258='{0},{1},"oh'), "quote opens on line 260"),
        ("log.csv", text(at50='{0},"{1},-'), "quote opens on line 52"),
        ("log.csv", text(at50='{0},{1},"oh', at90='{0},{1},a "b'), "quote opens on line 52"),
        ("log.csv", text(at70="state,step,note"), "another order"),
        ("log.csv", text("step,key,value", "{0},state,{1}"), "value in the column 'key'"),
        ("log.csv", text("a,key,value", "x,lr,y", at9="x,state,z"), "value in the column 'key'"),
        ("log.csv.gz", gzip.compress(text().encode())[:-200], "cannot be read"),
        ("log.xlsx", text(), "cannot be read"),
        ("log.json", json.dumps({"train": OBJECTS, "test": OBJECTS}), "train, test"),
        ("log.jsonl", '{"state": 1,}\n' * 50, "not a JSON object"),
    ],
    ids=lambda given: given if isinstance(given, str) and len(given) < 30 else "",
)
def test_what_cannot_be_read_whole_is_refused(tmp_path, name, content, message):
    with pytest.raises(tm.InputError, match=message):
        read(saved(tmp_path, content, name), ("state",))


def test_rows_between_two_stray_quotes_that_pair_up_are_pointed_out(tmp_path):
    log = read(saved(tmp_path, text(at50='{0},{1},"oh', at90='{0},{1},5"')))
    assert "Lines 52 to 92" in log.cautions[0]


def test_labels_with_spaces_are_not_split(tmp_path):
    path = saved(tmp_path, text("home town", "new {1}"), "log.txt")
    assert read(path).labels == ["new cat", "new dog", "new owl"]


def test_too_many_lines_are_refused_before_parsing(tmp_path, monkeypatch):
    monkeypatch.setattr("trainmem.streams.text_files.MAX_ROWS", 100)
    with pytest.raises(tm.InputError, match="more lines than the limit"):
        read(saved(tmp_path, text(at3="not,a,proper,row")))


@pytest.mark.parametrize("roles", [{}, {"group": "start"}, {"time": "step"}])
def test_a_torn_line_of_a_record_loses_only_its_step(tmp_path, roles):
    rows = [
        json.dumps({"step": n, "start": int(n > 4), "label": label, "note": "}}", "state": {}})
        for n, label in enumerate("aaabxcdd")
    ]
    for cut in range(1, len(rows[4]), 4):
        content = "\n".join([*rows[:4], rows[4][:cut], *rows[5:]])
        log = read(saved(tmp_path, content, "steps.jsonl"), ("label",), **roles)
        assert pairs(log) == {("a", "a"): 2, ("a", "b"): 1, ("c", "d"): 1, ("d", "d"): 1}
        assert log.left_out == {"cut short": 1} and "left out: 5." in log.cautions[0]


def test_steps_that_a_resume_logged_again_are_pointed_out(tmp_path):
    content = "\n".join(map(json.dumps, OBJECTS[:9] + OBJECTS[5:]))
    assert "falls from 8 to 5" in read(saved(tmp_path, content, "log.jsonl")).cautions[0]


def test_the_parts_of_a_step_are_merged_within_their_run():
    steps = {"run": [0, 0, 1, 0, 1], "t": [0, 0, 0, 1, 1], "state": ["a", None, None, "b", "a"]}
    result = tm.stream(steps | {"r": [None, 2, 3, 4, 5]}, group="run", time="t", value="r")
    assert (pairs(result.log), result.log.values.tolist()) == ({("a", "b"): 1}, [2, 4, 5])
    assert "Read 5 rows and used 3" in str(result) and "1 without a state" in str(result)


def test_categories_and_bins_that_never_occur_are_listed(tmp_path):
    frame = pd.DataFrame({"state": pd.Categorical(list("abab"), list("abc"))})
    frame.to_parquet(tmp_path / "log.parquet")
    for data in (frame, frame["state"], frame["state"].array, tmp_path / "log.parquet"):
        found = tm.stream(data).to_dict()
        assert (found["states"], found["unseen"]) == (["a", "b"], ["c"])
    assert "{(1, 2]}" in str(tm.stream([0.5, 2.5, 0.5], bins=[1, 2]))


def test_letters_that_the_font_lacks_are_left_to_the_browser():
    page = tm.stream(["晴れ", "雨", "雨"]).page().html()
    pictures = [base64.b64decode(x).decode() for x in re.findall(r'base64,([^"]+)', page)]
    assert pictures and all(">晴れ</text>" in picture for picture in pictures)


def test_compiling_needs_no_writable_folder(monkeypatch):
    def refuse(self):
        raise PermissionError

    monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", refuse)
    assert resampling._compiled(resampling.monte_carlo_p)(4, 9) == 0.5
