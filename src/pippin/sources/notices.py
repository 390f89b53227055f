"""Names the parts of a source that its package leaves out."""

import logging

_LOG = logging.getLogger("pippin.sources")


def notify(message: str) -> None:
    """Logs a warning, even while other libraries are silenced."""
    if _LOG.getEffectiveLevel() <= logging.WARNING:
        _LOG.handle(_LOG.makeRecord(_LOG.name, logging.WARNING, __file__, 0, message, (), None))
