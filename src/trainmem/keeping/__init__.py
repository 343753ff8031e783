"""`--keep`: store beside each save what a checkpoint loses, and put it back in a resume.

The watch and the audit run the same `Keeper`, so what the audit proves holds for the job.
"""
