"""The Core ML package format as plain data, and its reader and writer. Needs no PyTorch."""
