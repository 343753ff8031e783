"""Runs the script that --script names, with `run_noise` for all fresh entropy."""

import os
import random
import runpy
import sys

import numpy as np
import run_noise
import torch

os.urandom = run_noise.urandom
torch.seed = lambda: torch.manual_seed(run_noise.seed())
torch.seed(), random.seed(run_noise.seed()), np.random.seed(run_noise.seed())
at = sys.argv.index("--script")
_, sys.argv[0] = sys.argv.pop(at), sys.argv.pop(at)
runpy.run_path(sys.argv[0], run_name="__main__")
