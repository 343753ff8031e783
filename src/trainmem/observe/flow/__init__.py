"""Where would a value go in the rest of the run? Read the user's source from the running line on.

Nothing of the script's is run. Each value of interest carries a *label*, which passes to whatever
is computed from it or decided by it, as in a taint analysis. Names are looked up among the live
objects, so a call leads to the very function that would run.
"""
