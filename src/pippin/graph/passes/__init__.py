"""Passes on fx graphs. Each does one thing."""
