"""A released import path. The code is in `trainmem.sa.noise.long_memory`."""

from trainmem.sa.noise.long_memory import (
    attention,
    custom,
    elephant,
    event_weighted,
    polya_urn,
    replay,
)

__all__ = ["attention", "custom", "elephant", "event_weighted", "polya_urn", "replay"]
