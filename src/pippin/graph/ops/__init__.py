"""Calls that Pippin puts into a graph. Each runs in PyTorch, which specifies its lowering.

Those that are called while a model is traced are custom ops, and the others plain functions.
"""
