"""Samplers that split an order over the ranks and can resume it."""
