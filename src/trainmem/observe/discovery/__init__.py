"""Find the script's live state, and the access paths that lead to it."""
