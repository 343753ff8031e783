"""The measurements' results, and the run folder. They know tables, not models."""
