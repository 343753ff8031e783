import json
import shlex
import sys

import pytest
from audit.launchers import torchrun
from typer.testing import CliRunner

from trainmem.cli import app


@pytest.fixture
def measure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setattr("trainmem.cli.measure.end_cleanly_on_signals", lambda: None)

    def run(asked, *words, ranks=1):
        command = map(str, [*(torchrun(ranks) if ranks > 1 else [sys.executable]), *words])
        done = CliRunner().invoke(app, ["measure", *shlex.split(asked), "--json", "--", *command])
        return done.exit_code, json.loads(done.stdout) if done.stdout else done.stderr

    return run
