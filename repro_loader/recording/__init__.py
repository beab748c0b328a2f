"""What runs inside ranks and workers. A probe is a context manager that emits events and decides nothing."""
