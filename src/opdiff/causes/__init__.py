"""Hypotheses about an error. One is stated only if undoing it removes the error."""
