"""Python imports this at start-up in every process of an audited, measured or watched command."""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

_HERE = Path(__file__).parent


def _load(spec: "importlib.machinery.ModuleSpec | None") -> None:
    if spec and spec.loader:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start() -> None:
    # The script's environment need not have trainmem installed.
    _load(importlib.machinery.PathFinder.find_spec("trainmem", [str(_HERE.parents[2])]))
    module, function = os.environ["PYTHON_TRAINMEM_START"].split(":")
    getattr(importlib.import_module(module), function)()


def _give_up(reason: str) -> None:
    sys.stderr.write("trainmem " + reason + "\n")
    sys.stderr.flush()
    # A real job goes on, but an audited or measured script would run unguarded.
    if "TRAINMEM_AUDIT_PLAN" in os.environ:
        os._exit(70)


if sys.version_info < (3, 10):  # noqa: UP036
    _version = ".".join(map(str, sys.version_info[:2]))
    _give_up("needs Python 3.10 or later, but " + sys.executable + " is " + _version + ".")
elif "PYTHON_TRAINMEM_START" in os.environ:
    try:
        _start()
    except Exception as error:
        _give_up("cannot watch " + sys.executable + ": " + repr(error))
_others = [entry for entry in sys.path if Path(entry) != _HERE]
_load(importlib.machinery.PathFinder.find_spec("sitecustomize", _others))
