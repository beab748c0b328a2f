"""The result of a check, and its forms as text and JSON."""
