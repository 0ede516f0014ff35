"""The small jobs, which need no diagnosis of a whole run."""
