import gc
import os
import signal
from pathlib import Path

import pytest

# The suite runs one process a core; more threads than that only fight.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shell's background job ignores Ctrl-C, and so would the processes that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    # The libraries are imported by now. Each full collection would walk their objects again.
    gc.collect()
    gc.freeze()


@pytest.fixture
def undrawn(monkeypatch):
    """Pages get blank images, for tests that write many as a by-product. Drawing is slow."""
    monkeypatch.setattr("trainmem.report.style.data_url", lambda figure: "data:,")


@pytest.fixture(scope="session")
def shared():
    """The folder of reference material beside the checkout, which is not part of the project."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the reference material in ../shared is absent")
    return folder
