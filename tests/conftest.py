import gc
import os
import signal
import sys
from pathlib import Path

import pytest

# The suite runs one process a core; more threads than that only fight.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shell's background job ignores Ctrl-C, and so would the processes that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


TEST_MODULES = set()


def pytest_itemcollected(item):
    TEST_MODULES.add(item.module.__name__)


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


@pytest.fixture(autouse=True)
def other_tests_out_of_sight(request, monkeypatch):
    """An observer in this process would take every collected test file for the user's code."""
    for name in TEST_MODULES - {request.module.__name__}:
        monkeypatch.delitem(sys.modules, name)
    # An earlier test may have asked about this one's module while that was hidden.
    if frames := sys.modules.get("trainmem.observe.discovery.frames"):
        frames.is_installed.cache_clear()
