"""What would it cost to lose or to change a part of the state?"""
