"""Runs the checks that need the simulated device, which cannot be unregistered, in one process."""

import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils import backend_registration

needs_simulation = pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot simulate a device",
)


@needs_simulation
def test_on_a_second_device():
    files = sorted(Path(__file__).parent.glob("check_*.py"))
    words = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
