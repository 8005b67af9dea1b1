"""Gymnasium, PettingZoo and tensor environments."""
