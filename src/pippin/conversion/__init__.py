"""The whole path from a model to a verified package."""

from pippin.conversion.api import convert, explain, split
from pippin.conversion.compressing import compress
from pippin.conversion.report import Report
from pippin.conversion.reverify import verify

__all__ = ["Report", "compress", "convert", "explain", "split", "verify"]
