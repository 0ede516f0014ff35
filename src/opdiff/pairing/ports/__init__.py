"""Two ports of one PyTorch model: names propose which tensors answer each other, values decide."""
