"""Random streams must differ between readers and epochs, and follow the seed."""
