"""Follow the script's updates, saves and loads."""
