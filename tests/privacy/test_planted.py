"""Marked strings in the environment, the command, keys, values and rows reach no output."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
SCRIPT = HERE / "planted.py"
MARK = "zq9"


class Planted:
    def __init__(self, folder, seed):
        self.folder = folder
        self.rng = random.Random(seed)
        self.printed = ""
        self.environment = {"ACCOUNT": self.marked(), "HF_TOKEN": self.marked()}
        (folder / "job").mkdir()
        rows = [f"{self.marked()} isn't \\ é {self.marked()}" for _ in range(14)]
        (folder / "job/rows.txt").write_text("\n".join(rows))
        options = [
            ["--token", self.marked()],
            [f"--api-key={self.marked()}"],
            [f"wandb.hub_token={self.marked()}"],
            ["--store", f"s3://user:{self.marked()}@bucket/run"],
        ]
        self.rng.shuffle(options)
        self.options = [word for option in options for word in option]
        self.prefix = f"PREFIXED={self.marked()}"

    def marked(self):
        return MARK + "".join(self.rng.choices("abcXYZ0123_", k=self.rng.randint(8, 20)))

    def script(self, out, *flags):
        return [sys.executable, str(SCRIPT), out, "job/rows.txt", *self.options, *flags]

    def trainmem(self, *words):
        done = subprocess.run(
            [sys.executable, "-m", "trainmem", *words],
            cwd=self.folder,
            env=os.environ | self.environment,
            capture_output=True,
            text=True,
        )
        # The job's own standard output passes through a watch.
        printed = done.stderr if words[0] == "watch" else done.stdout + done.stderr
        # An error shows the user what the script would have shown on the same terminal.
        self.printed += re.sub(r"\| the first row is .*", "", printed)
        return done

    def leaks(self):
        texts = {"printed": self.printed}
        for file in (self.folder / "out").rglob("*.*"):
            if file.suffix == ".parquet":
                texts[str(file)] = pd.read_parquet(file).to_csv()
            else:
                texts[str(file)] = file.name + file.read_text(errors="replace")
        assert len(texts) > 3
        lines = ((name, line) for name, text in texts.items() for line in text.splitlines())
        # An image's base64 holds any short string by chance.
        lines = ((name, line.partition("base64,")[0]) for name, line in lines)
        return [(name, line[line.find(MARK) - 60 :][:120]) for name, line in lines if MARK in line]


def test_watch_and_report(tmp_path):
    planted = Planted(tmp_path, seed=1)
    for flags in ((), ("--resume",)):
        watch = ["watch", "--record", "out/record", "--", "env", planted.prefix]
        assert planted.trainmem(*watch, *planted.script("job", *flags)).returncode == 0
    (resume,) = json.loads(planted.trainmem("report", "out/record", "--json").stdout)["resumes"]
    assert [loss["carrier"] for loss in resume["lost"]] == ["rng", "data"]
    assert resume["lost"][1]["path"] == resume["lost"][0]["path"]  # and not the count
    assert "calls[<text-" in str(resume)
    assert planted.leaks() == []


def test_audit(tmp_path):
    planted = Planted(tmp_path, seed=2)
    train = " ".join([planted.prefix, *planted.script("{dir}")])
    audit = ["audit", "--json", "--steps", "3", "--debug", "out/debug", "--out", "out/page"]
    done = planted.trainmem(*audit, "--train", train, "--resume", f"{train} --resume")
    confirmed = {each["path"] for each in json.loads(done.stdout)["culprits"] if each["confirmed"]}
    assert {path.partition("-")[0] for path in confirmed} == {"calls[<text", "generators[<text"}
    failing = f"bash -c 'export {train.replace(' ', '; ', 1)} --fail'"
    done = planted.trainmem("audit", "--debug", "out/failed", "--train", failing, "--resume", train)
    assert "RuntimeError: cannot log in with '***'" in done.stderr
    assert "the first row is <text-" in (tmp_path / "out/failed/run-1/output.txt").read_text()
    assert planted.leaks() == []


def test_measure(tmp_path):
    planted = Planted(tmp_path, seed=3)
    measure = ["measure", "attribute", "--at", "2", "--updates", "9", "--repeats", "2"]
    command = [planted.prefix, *planted.script("{dir}")]
    done = planted.trainmem(*measure, "--out", "out/run", "--", *command)
    assert done.returncode == 0, done.stderr
    assert planted.leaks() == []


def test_a_job_whose_record_has_its_keys_unmasked_goes_on(tmp_path):
    """The record is of format 1. Its second start lost the generator.

    That format has nothing by which a generator of the script's own could be seen to have come
    back, where the job ended at its save.
    """
    planted = Planted(tmp_path, seed=1)
    shutil.copytree(HERE / "job-1", tmp_path, dirs_exist_ok=True)
    assert planted.environment["ACCOUNT"] in (tmp_path / "record/resumes/2.json").read_text()
    for flags in (("--resume", "--complete"), ("--resume",)):
        planted.trainmem("watch", "--record", "record", "--", *planted.script("job", *flags))
    resumes = json.loads(planted.trainmem("report", "record", "--json").stdout)["resumes"]
    assert [resume["restored"] for resume in resumes] == ["no", "unknown", "no"]
    assert resumes[0]["lost"] == resumes[2]["lost"]
    assert MARK not in planted.printed
