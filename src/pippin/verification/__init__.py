"""Holds a package, run on the portable runtime, to its source, and plans its precision by that."""
