"""A run that is saved and restored must go on as the unbroken run does."""
