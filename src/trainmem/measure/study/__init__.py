"""Grids of measurements: the study file and its executors."""

# Before pandas: pip's wheel of that loads the system's libstdc++, which conda's torch cannot use.
import torch  # noqa: F401
