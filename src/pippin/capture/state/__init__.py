"""What a model keeps between calls: buffers that become state, and Python objects."""
