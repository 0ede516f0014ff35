"""Long runs: when their error starts to rise, and whether that is drift or a fault."""
