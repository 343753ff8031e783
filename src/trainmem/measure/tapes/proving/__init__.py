"""Is the replay the script's own step, as it is and after a change of state?"""
