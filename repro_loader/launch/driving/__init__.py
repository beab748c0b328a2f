"""Take a pipeline through its epochs, in the place of a training loop."""
