"""coremltools, imported without its complaints about the platform.

Import this module before any part of coremltools.
"""

import logging
import warnings

_logger = logging.getLogger("coremltools")
_level = _logger.level
_logger.setLevel(logging.CRITICAL)
try:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import coremltools
        from coremltools.converters.mil import mil
finally:
    _logger.setLevel(_level)

__all__ = ["coremltools", "mil"]
