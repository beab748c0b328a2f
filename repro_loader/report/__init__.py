"""The result of a check, and its forms as text, JSON and a page."""
