"""The pytest plugin of repro-loader. While it is unused, it imports neither torch nor NumPy nor the harness."""
