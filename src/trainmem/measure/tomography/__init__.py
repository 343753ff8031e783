"""How many past updates does the next one depend on?"""
