"""What does the order of the data cost?"""
