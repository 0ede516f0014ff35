"""What computes the layers, modules and operators of PyTorch."""
