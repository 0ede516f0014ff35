"""The typed verbs that need the whole pipeline. The small jobs are whole in `tools`."""
