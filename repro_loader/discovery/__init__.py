"""Notice the loaders that a test suite uses, copy them, and check the copies. The pytest plugin drives this."""
