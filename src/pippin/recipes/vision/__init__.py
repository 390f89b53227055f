"""The recipe for a vision-language model: image encoders, and a decoder that takes embeddings."""
