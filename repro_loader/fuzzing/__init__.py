"""Search for a failing setup with Hypothesis, and shrink it."""
