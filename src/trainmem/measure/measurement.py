"""A released import path. The code is in `trainmem.runner.measurement`."""

from trainmem.runner.measurement import Cost, Measurement

__all__ = ["Cost", "Measurement"]
