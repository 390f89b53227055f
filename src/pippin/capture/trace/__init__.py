"""Runs a model on fake tensors, and records a graph that mutates nothing."""
