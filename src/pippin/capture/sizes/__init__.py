"""Flexible sizes: their ranges, and proof that a trace holds over them."""
