"""What a run leaves behind: per-step records, complete checkpoints, and their comparison."""
