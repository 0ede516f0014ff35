"""The ways of measuring an operator. Each gives `Evidence`, and decides nothing."""
