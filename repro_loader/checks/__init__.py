"""Pure functions from traces to facts, one module for each family of findings."""
