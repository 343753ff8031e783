"""Follow the script's updates, forward passes, saves and loads."""
