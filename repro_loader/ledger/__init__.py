"""The one account of what was delivered: its units, what the stream owes, and what is lost or repeated."""
