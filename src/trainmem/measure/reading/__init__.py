"""Reading run folders back, alone, side by side or as a study. This needs no torch."""
