"""What computes a replay: NumPy kernels, or a framework."""
