"""Simulate devices, and watch which one is in use."""
