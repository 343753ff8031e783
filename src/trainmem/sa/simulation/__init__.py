"""Running the iteration, compiled or in plain Python."""
