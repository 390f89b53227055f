"""coremltools, imported without its complaints about the platform.

Import this module before any part of coremltools.
"""

from pippin.quiet import quietly

with quietly():
    import coremltools
    from coremltools.converters.mil import mil

__all__ = ["coremltools", "mil"]
