import runpy
import sys
from pathlib import Path

import pytest

import trainmem as tm
from trainmem.launch import processes, side_by_side

HERE = Path(__file__).parent
Server = runpy.run_path(str(HERE / "warm_start.py"))["Server"]


@pytest.fixture(scope="session")
def servers():
    started = {}
    yield started
    for server in started.values():
        server.close()


@pytest.fixture
def audit(servers, monkeypatch, tmp_path):
    """Audits a script that takes --out, --fault and --resume, in processes that start warm."""
    monkeypatch.chdir(tmp_path)

    def run(
        script, fault=None, *, preload=(), out="{dir}", words=(), resume=("--resume",), **options
    ):
        if preload not in servers:
            servers[preload] = Server(*preload)
        monkeypatch.setattr(processes, "spawn", servers[preload].spawn)
        monkeypatch.setattr(side_by_side, "MOST_AT_ONCE", 1)  # the server has one child at a time
        train = [sys.executable, HERE / "scripts" / script, "--out", out, *words]
        train += ["--fault", fault] if fault else []
        return tm.audit_resume(train, [*train, *resume], fork=False, **options)

    return run
