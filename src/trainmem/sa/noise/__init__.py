"""Noise sources: what Z is, and how it is drawn."""
