"""The NumPy kernels of compiled operators. Each computes a box of its result."""
