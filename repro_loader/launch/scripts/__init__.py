"""What a rank does when its target is an unmodified training script."""
