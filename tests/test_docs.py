"""The manual and the examples run as they are written."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import typer

from trainmem.cli import app
from trainmem.study.plan import read_plan

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def having(language):
    return pytest.mark.parametrize(
        "page", [p for p in PAGES if blocks(p, language)], ids=lambda page: page.name
    )


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@having("python")
def test_python_blocks_run(page, capsys):
    import torch

    torch.manual_seed(0)
    Path("page.py").write_text("\n".join(blocks(page, "python")))
    runpy.run_path("page.py")
    assert capsys.readouterr().out


@having("toml")
def test_study_files_are_accepted(page):
    for text in blocks(page, "toml"):
        Path("study.toml").write_text(text)
        assert read_plan("study.toml", {}).cells


@having("sh")
def test_commands_parse(page):
    commands = typer.main.get_command(app).commands
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *words = shlex.split(line, comments=True)
        if program == "trainmem":
            assert commands[words[0]].make_context(words[0], words[1:])
        else:
            assert program in ("pip", "python") or (ROOT / program).is_file()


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
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name
)
def test_examples_run(example, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [example.name])
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out
