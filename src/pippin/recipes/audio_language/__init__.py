"""The recipe for an audio language model, which takes recordings as others take images."""
