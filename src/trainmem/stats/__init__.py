"""Intervals and tests on plain arrays. Knows nothing of training."""
