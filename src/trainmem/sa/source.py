"""A released import path. The code is in `trainmem.sa.noise.source`."""

from trainmem.sa.noise.source import FiniteModel, LimitLaws, Noise

__all__ = ["FiniteModel", "LimitLaws", "Noise"]
