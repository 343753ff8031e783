"""Grids of measurements: the study file and its executors."""
