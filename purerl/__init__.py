"""Reinforcement learning for PyTorch in the style of JAX."""
