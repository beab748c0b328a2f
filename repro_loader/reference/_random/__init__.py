"""Seeds, shuffles and generator states."""
