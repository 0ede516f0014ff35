"""Real runtimes as devices, with their own bugs and nothing planted."""
