"""Count what a process holds."""
