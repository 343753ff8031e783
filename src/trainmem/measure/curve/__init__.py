"""How long does the memory last?"""
