"""Map-style datasets, and what all wrappers share."""
