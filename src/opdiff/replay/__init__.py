"""An operator computed again from the device's own inputs: its own error, and its floor."""
