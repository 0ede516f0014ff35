"""One tensor against the tolerance of its precision, and what that precision is."""
