"""What a device may have computed instead: a replay with one thing changed."""
