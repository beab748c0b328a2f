"""Carry what the user handed over to a rank, and make it a pipeline there."""
