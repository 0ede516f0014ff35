"""The one way through: read, pair, measure, diagnose, report."""
