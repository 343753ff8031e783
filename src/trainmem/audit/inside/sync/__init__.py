"""Find the sync point: the first training forward pass after the audited save or the load."""
