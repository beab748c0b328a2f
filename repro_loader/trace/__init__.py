"""What a run leaves behind, as plain data. Reading it needs no torch."""
