"""Which epoch a pass of a loader is in, and how that reaches the pieces that it reads."""
