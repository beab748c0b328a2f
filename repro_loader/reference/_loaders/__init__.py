"""Loaders, and the threads and workers behind them."""
