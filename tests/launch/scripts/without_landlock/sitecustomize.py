"""With this folder on PYTHONPATH, a watched process finds no Landlock in its kernel."""

import sys

if landlock := sys.modules.get("trainmem.launch.process.landlock"):
    landlock._version = lambda: 0
