"""Which carrier or layer holds the memory?"""
