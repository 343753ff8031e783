"""The watcher, which runs inside the user's script. It needs only torch and NumPy there."""
