"""See the state, updates, saves and loads of a live script, and change nothing.

Nothing in here sleeps, blocks, exits or talks to another process, so it is safe in a real job.
"""
