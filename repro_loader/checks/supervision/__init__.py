"""What the model is taught, held against what was loaded."""
