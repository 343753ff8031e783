"""Every public function and class says what it takes and gives, with an example that runs."""

import doctest
import inspect
import os
import re
import shutil
import sys
from importlib import import_module
from pathlib import Path

import pytest
from test_interface import MODULES

PUBLIC = {
    f"{module}.{name}": value
    for module in MODULES
    for name in import_module(module).__all__
    if callable(value := getattr(import_module(module), name))
}
# Their keywords are the caller's own names, an optimizer's fields, or a scenario's parameters.
OPEN_KEYWORDS = {"trainmem.save_state", "trainmem.Phase", "trainmem.sa.scenario"}
AUDITS = {"trainmem.audit_resume", "trainmem.assert_resumes_exactly"}


def section(text, title):
    found = re.search(rf"^{title}:\n((?:(?: .*)?\n)+)", f"{text}\n", re.MULTILINE)
    return found[1] if found else ""


@pytest.mark.parametrize("name", PUBLIC)
def test_arguments_and_result_are_described(name):
    value, text = PUBLIC[name], inspect.getdoc(PUBLIC[name])
    assert ">>> " in section(text, "Example")
    if inspect.isclass(value) and issubclass(value, Exception):
        return
    signature = inspect.signature(value)
    entries = re.findall(r"^    (\S[^:]*):", section(text, "Args"), re.MULTILINE)
    assert set(re.findall(r"\w+", " ".join(entries))) == set(signature.parameters)
    assert inspect.isclass(value) or signature.return_annotation is None or section(text, "Returns")
    forwarded = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    assert not forwarded or name in OPEN_KEYWORDS


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in AUDITS)) for name in PUBLIC]
)
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    shutil.copy(Path(__file__).parents[1] / "examples/scripts/resumable.py", "train.py")
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    for example in doctest.DocTestFinder().find(PUBLIC[name], name, globs={}):
        runner.run(example)
    assert runner.tries and not runner.failures
