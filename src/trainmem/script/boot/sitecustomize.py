"""Python imports this at start-up in every process of an audited command."""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path


def _load(spec: "importlib.machinery.ModuleSpec | None") -> None:
    if spec and spec.loader:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start() -> None:
    here = Path(__file__).parent
    # The script's environment need not have trainmem installed.
    _load(importlib.machinery.PathFinder.find_spec("trainmem", [str(here.parents[2])]))
    from trainmem.script.attach import attach

    attach()
    others = [entry for entry in sys.path if Path(entry) != here]
    _load(importlib.machinery.PathFinder.find_spec("sitecustomize", others))


if sys.version_info < (3, 10):  # noqa: UP036
    _version = ".".join(map(str, sys.version_info[:2]))
    sys.stderr.write(
        "trainmem needs Python 3.10 or later, but " + sys.executable + " is " + _version + ".\n"
    )
    os._exit(70)
try:
    _start()
except Exception as error:
    # Python would print the error and go on, and the script would run unguarded.
    print(f"trainmem cannot watch {sys.executable}: {error!r}", file=sys.stderr, flush=True)
    os._exit(70)
