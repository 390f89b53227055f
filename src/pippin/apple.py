"""The whole of coremltools, imported without its complaints about the platform.

It takes seconds, and is for Apple's runtime and the user's own MIL programs. Whatever else Pippin
needs of coremltools comes from `package.private_import`.
"""

from pippin.quiet import quietly

with quietly():
    import coremltools
    from coremltools.converters.mil import mil

__all__ = ["coremltools", "mil"]
