"""Rewrites a model into an equal one whose weights lose less when they are rounded."""
