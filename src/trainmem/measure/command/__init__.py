"""`trainmem measure`: start the user's command, and measure inside it."""

ENTRY_POINT = "trainmem.measure.command.inside"
