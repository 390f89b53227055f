"""Ops that PyTorch lacks, each with reference code in PyTorch, and passes on fx graphs. No MIL."""
