"""Does the past come back in later updates?"""
