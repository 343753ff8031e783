"""Record a script's own updates, and replay them on other states.

A *tape* is one real update as a function of the state: the calls that touch the model, or anything
that came from it. Whatever does not depend on the state is data, and is kept as a constant.
"""
