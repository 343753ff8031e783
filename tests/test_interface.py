"""The public interface is a promise. `interface.txt` may gain lines, and lines may gain options."""

import inspect
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import typer

import trainmem as tm
from trainmem.cli import app
from trainmem.errors import require

PINNED = Path(__file__).with_name("interface.txt")
STUB = PINNED.parents[1] / "src" / "trainmem" / "__init__.pyi"
MODULES = (
    "trainmem",
    "trainmem.histories",
    "trainmem.sa",
    "trainmem.lightning",
    "trainmem.huggingface",
)


def parameter_text(parameter):
    if parameter.default is not parameter.empty and callable(parameter.default):
        parameter = parameter.replace(default=...)
    return parameter.replace(annotation=parameter.empty)


def signature(function):
    found = inspect.signature(function)
    parameters = [parameter_text(p) for p in found.parameters.values() if p.name != "self"]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def interface():
    lines = []
    for name in MODULES:
        module = import_module(name)
        for public in module.__all__:
            value = getattr(module, public)
            plain = inspect.ismodule(value) or (
                inspect.isclass(value) and issubclass(value, Exception)
            )
            lines.append(f"{name}.{public}{'' if plain else signature(value)}")
    methods = (tm.Learner.from_checkpoint, tm.Monitor.__call__, tm.Recorder.log)
    lines += [f"trainmem.{method.__qualname__}{signature(method)}" for method in methods]
    for name, command in typer.main.get_command(app).commands.items():
        lines.append(" ".join(["trainmem", name, *(option.opts[0] for option in command.params)]))
    return lines


def stub():
    """The lazy exports as plain imports, which is all that an editor can follow."""
    lines = [
        "# Written by `python tests/test_interface.py`, for editors.",
        "# isort: skip_file",
        "",
    ]
    for name, target in sorted(tm._EXPORTS.items()):
        home = f".{target.partition(':')[0]}" if ":" in target else "."
        lines.append(f"from {home} import {name} as {name}")
    return "\n".join([*lines, "", "__version__: str", ""])


def test_editors_see_every_export():
    assert STUB.read_text() == stub(), "run: python tests/test_interface.py"


def test_names_signatures_and_flags_are_as_pinned():
    assert interface() == PINNED.read_text().splitlines()


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("state.carriers", "Key CARRIERS"),
        ("state.snapshot", "capture restore"),
        ("state.values", "copied"),
        ("measure.results.result", "Result"),
    ],
)
def test_import_paths_that_a_release_taught(module, names):
    assert set(names.split()) <= set(dir(import_module(f"trainmem.{module}")))


def test_the_reference_names_every_export():
    reference = (PINNED.parents[1] / "docs" / "reference.md").read_text()
    assert [name for name in tm.__all__ if f"`{name}`" not in reference] == []


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import trainmem.cli", "torch numba pandas matplotlib"),
        ("trainmem.load, trainmem.stream, trainmem.sa", "torch"),
    ],
)
def test_heavy_libraries_load_only_when_needed(code, absent):
    script = f"import sys, trainmem; {code}; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert not set(absent.split()) & set(loaded.stdout.split())


def test_a_missing_extra_gives_its_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(tm.InputError, match=r'pip install "\.\[cluster\]"'):
        require("distributed", "cluster")


if __name__ == "__main__":
    STUB.write_text(stub())
    PINNED.write_text("\n".join(interface()) + "\n")
