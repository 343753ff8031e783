"""Stochastic approximation under noise with memory."""
