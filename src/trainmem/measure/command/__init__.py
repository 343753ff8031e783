"""`trainmem measure`: start the user's command, and measure inside it."""
