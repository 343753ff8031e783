"""Decide from their events whether two runs agree: bit for bit, or within rounding noise."""
