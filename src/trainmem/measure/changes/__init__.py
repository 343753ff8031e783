"""What a branch may change: its state at the start, and hyperparameters from there on."""
