"""Iterable datasets: seeding, splitting and resuming them."""
