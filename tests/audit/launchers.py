"""Launchers with their rendezvous in a file: the default store listens on every interface."""

import os
import sys
from pathlib import Path

import pytest

import trainmem as tm

SCRIPTS = Path(__file__).parent / "scripts"
PROGRAMS = Path(sys.executable).parent
ANY_SCRIPT = [sys.executable, SCRIPTS / "any_script.py"]
OWN_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"  # rank 0 opens it, through loopback.py
IN_A_FILE = ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-conf=store_type=file"]


def torchrun(ranks):
    return [OWN_STORE, PROGRAMS / "torchrun", "--nproc-per-node", str(ranks), *IN_A_FILE]


def launched(launcher, script, fault, **options):
    train = [*launcher, SCRIPTS / script, "--out", "{dir}", "--fault", fault]
    return tm.audit_resume(train, [*train, "--resume"], **options)


def audit_script(
    script, fault=None, *, own_servers=False, out="{dir}", words=(), resume=("--resume",), **options
):
    """Audit a script that takes --out, --fault and --resume. All go through one program, so
    that they start warm. A script with large imports of its own is better off with `own_servers`.
    """
    train = [sys.executable, SCRIPTS / script] if own_servers else [*ANY_SCRIPT, SCRIPTS / script]
    train += ["--out", out, *words]
    if fault:
        train += ["--fault", fault]
    return tm.audit_resume(train, [*train, *resume], **options)


def causes(result):
    assert all(culprit.confirmed for culprit in result.culprits), result
    return {culprit.path: culprit.carrier for culprit in result.culprits}


def python_named(variable):
    if not (python := os.environ.get(variable)):
        pytest.skip(f"{variable} names no interpreter; scripts/other-environments makes one")
    return python
