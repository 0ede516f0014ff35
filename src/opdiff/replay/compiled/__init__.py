"""Replay of compiled operators in NumPy, from their dumped inputs, with no model."""
