"""Replaces a model's weights by compressed ones, and measures what that costs."""

from pippin.compression.options import Compression
from pippin.compression.pipeline import Compressed
from pippin.compression.report import CompressionReport

__all__ = ["Compressed", "Compression", "CompressionReport"]
