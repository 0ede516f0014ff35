"""Whether each operator is wrong, whether the results are right, and the verdict."""
