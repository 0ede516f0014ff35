"""Faulty kernels, rebuilt small: one module for each round of public reports, and our own."""
