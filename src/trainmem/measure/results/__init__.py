"""What the results of all questions share, and the run folder. They know tables, not models."""
