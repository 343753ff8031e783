"""How large must the probe be?"""
