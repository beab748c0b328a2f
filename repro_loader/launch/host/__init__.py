"""Ask for runs, and collect their histories."""
