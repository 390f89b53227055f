"""The whole path from a model to a verified package."""

from pippin.conversion.api import convert, explain

__all__ = ["convert", "explain"]
