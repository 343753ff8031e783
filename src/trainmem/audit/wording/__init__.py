"""An audit's result as sentences, advice, figures and tables."""
