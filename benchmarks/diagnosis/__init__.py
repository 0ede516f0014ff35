"""Counts what the diagnosis gets right, on runs whose faults are known."""
