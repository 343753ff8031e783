"""Explain a loss spike, by rerunning the updates around it without some of them."""
