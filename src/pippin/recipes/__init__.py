"""A recipe turns a kind of source into a `Bundle`. It knows the model's library, and no MIL."""
