"""A released import path. The code is in `trainmem.runner.driver`."""

from trainmem.runner.driver import measure

__all__ = ["measure"]
