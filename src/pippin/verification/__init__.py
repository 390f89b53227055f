"""Holds a package, run on the portable runtime, to the PyTorch model that it came from."""
