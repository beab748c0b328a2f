"""Watch what a run writes, loads and imports."""
