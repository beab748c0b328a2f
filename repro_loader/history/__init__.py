"""All that a run showed, as plain data. Reading it needs no torch."""
