"""The watched process: its rank, its channel to the audit, its seeds and its write guard."""
