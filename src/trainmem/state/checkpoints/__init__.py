"""Open, read and write every checkpoint format, and load one into a model."""
