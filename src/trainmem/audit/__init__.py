"""Does a script resume exactly from its checkpoint, and if not, why?"""
