"""What a model is given, and what its loss asks of it."""
