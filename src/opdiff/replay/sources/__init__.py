"""Where a replay comes from: a model, a compiled operator, or a PyTorch recording."""
