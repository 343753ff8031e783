"""Start the watched runs, collect their events, and align a resume with its reference."""
