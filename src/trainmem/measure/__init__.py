"""`trainmem measure` and its Python functions. Each question has a folder: its run, its result."""
