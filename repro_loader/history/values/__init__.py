"""How a sample or a batch becomes digests, rows and tokens."""
