"""Gradient estimators, a minimiser and reinforcement learning, under noise with memory."""
