"""All that runs inside the user's process during an audit. It needs torch and NumPy only."""
