"""Replay of a PyTorch recording: from its own tensors, or with the model."""
