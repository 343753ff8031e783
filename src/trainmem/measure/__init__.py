"""Measurements of training memory, written over the verbs of an engine."""
