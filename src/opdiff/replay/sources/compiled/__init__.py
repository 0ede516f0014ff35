"""What a compiled operator computes, where no model says so."""
