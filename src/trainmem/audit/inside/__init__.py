"""What the audit does inside the user's script. It needs torch and NumPy only."""
