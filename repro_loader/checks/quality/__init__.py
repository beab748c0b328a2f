"""Faults within the samples and their order, which every run may share."""
