"""Does a script resume with all of its state? Start it, align its runs, and prove each cause.

The modules of `inside` run in the user's script. All others run in the audit's own process, and
never import torch.
"""

ENTRY_POINT = "trainmem.audit.inside.hooks"
