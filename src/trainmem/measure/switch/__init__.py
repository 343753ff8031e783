"""Should the optimizer's state be kept when the data changes?"""
