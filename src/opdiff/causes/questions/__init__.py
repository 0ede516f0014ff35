"""The questions that are put to a wrong tensor's values. Each yields guesses, and tests none."""
