"""Does a script resume exactly? Start it, align its runs, and prove each cause by repair.

The modules here run in the audit's own process and never import torch. Those in `watch` run
inside the user's script.
"""
