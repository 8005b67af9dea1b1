"""Reward signals: each adds a stream of reward with its own strength, gamma and value head."""
