"""The manual and the examples run as they are written."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import studies
import yaml
from audit.launchers import SCRIPTS, torchrun

from trainmem.measure.study import plan, runner
from trainmem.zoo import data as zoo

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
LAUNCHER, DDP = r"torchrun --nproc-per-node (\d)", SCRIPTS / "usual_saves.py"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def having(language):
    """A page that runs a script starts many processes, so it is among the slow tests."""

    def marks(page):
        text = "".join(blocks(page, language))
        return (
            [pytest.mark.slow]
            if re.search(r"audit|assert_resumes|trainmem (measure|watch)", text)
            else []
        )

    pages = [pytest.param(p, id=p.name, marks=marks(p)) for p in PAGES if blocks(p, language)]
    return pytest.mark.parametrize("page", pages)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    shutil.copy(ROOT / "examples/scripts/transformer.py", "train.py")


@having("python")
def test_python_blocks_run(page, capsys):
    import torch

    torch.manual_seed(0)
    Path("page.py").write_text("\n".join(blocks(page, "python")))
    tests = [value for name, value in runpy.run_path("page.py").items() if name.startswith("test_")]
    for test in tests:
        test()
    assert tests or capsys.readouterr().out


@having("toml")
def test_study_files_are_accepted(page):
    for text in blocks(page, "toml"):
        Path("study.toml").write_text(text)
        assert plan.read_plan("study.toml", {}).cells


@pytest.fixture
def readers_files(monkeypatch):
    """The files that the commands name. Studies are cut short, and nothing is downloaded."""
    Path("study.toml").write_text(blocks(ROOT / "docs/studies.md", "toml")[0])
    rng = np.random.default_rng(0)
    log = {"run": np.repeat([1, 2], 200), "step": range(400), "domain": rng.choice(["a", "b"], 400)}
    pd.DataFrame(log | {"loss": rng.normal(3, 0.1, 400)}).to_csv("log.csv", index=False)
    x, y = rng.integers(256, size=(220, 3, 32, 32), dtype=np.uint8), np.arange(220) % 2
    images = zoo.Data(x[:200], y[:200], x[200:], y[200:])
    np.savez("cifar100-subset.npz", **images._asdict())
    monkeypatch.setattr(zoo, "built_in", lambda name, root: images)
    short = {"models": "mlp", "stages": 1, "seeds": 2, "repeats": 2, "batch_size": 4}
    read = plan.read_study
    monkeypatch.setattr(plan, "read_study", lambda file, changes: read(file, changes | short))
    monkeypatch.setattr(runner, "USUAL_WORKERS", 1)


@having("sh")
def test_commands_run(page, readers_files):
    for line in "".join(blocks(page, "sh")).splitlines():
        # The same launcher, but with its rendezvous off the network.
        line = re.sub(LAUNCHER, lambda found: " ".join(map(str, torchrun(found[1]))), line)
        line = line.replace("ddp.py --out {dir}", f"{DDP} --out {{dir}} --fault dcp")
        program, *words = shlex.split(line, comments=True)
        if words[0:1] == ["watch"]:  # which takes the place of its process
            subprocess.run([program, *words], check=True)
        elif program == "trainmem":
            result = studies.trainmem(*words)
            assert result.exit_code == 0 and result.stdout, result.stderr
        else:  # these install the project or run these tests
            assert program == "pip" or (ROOT / program).is_file()


@having("yaml")
def test_workflows_run_their_audit(page):
    (job,) = yaml.safe_load(*blocks(page, "yaml"))["jobs"].values()
    (command,) = (step["run"] for step in job["steps"] if "trainmem" in step.get("run", ""))
    assert studies.trainmem(*shlex.split(command)[1:]).exit_code == 0
    assert Path(job["steps"][-1]["with"]["path"], "report.html").exists()


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)",
        re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL),
    ):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize(
    "example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name
)
def test_examples_run(example, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [example.name])
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out
