"""Long training runs: healthy pairs, faults from a random step, and the cost of watching."""
