"""Runs that did not end well, and batches that break the user's invariant."""
