"""From a PyTorch module to a functional ATen graph. Knows nothing of MIL."""
