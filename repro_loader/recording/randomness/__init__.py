"""Watch random generators, and other inputs that differ from run to run."""
