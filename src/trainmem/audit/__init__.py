"""Does a script resume with all of its state? Start it, align its runs, and prove each cause.

These modules run in the audit's own process and never import torch. Those of `trainmem.audit.inside`
run inside the user's script.
"""
