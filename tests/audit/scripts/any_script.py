"""`python any_script.py train.py ...` does what `python train.py ...` does."""

import runpy
import sys
from pathlib import Path

import torch  # noqa: F401

del sys.argv[0]
sys.path[0] = str(Path(sys.argv[0]).parent)
runpy.run_path(sys.argv[0], run_name="__main__")
