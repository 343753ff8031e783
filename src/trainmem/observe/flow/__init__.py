"""Does this value matter? Read the user's source from the running line on, and run none of it.

Each value of interest carries a *label*, which passes to whatever is computed from it or decided
by it. Names are looked up among the live objects, so a call leads to the very function that would
run. A value is harmless only if its label meets nothing but the uses that `library` lists.

`prospects`, `later` and `after_save` ask, and `following.follow` is the one function that answers.
"""
