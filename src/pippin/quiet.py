"""Silences other libraries where what they say is of no use to Pippin's users."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

_LOCK = threading.Lock()
_QUIET_THREADS: list[int] = []
_IS_ENABLED = logging.Logger.isEnabledFor


class _MatchesInQuietThreads(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return threading.get_ident() in _QUIET_THREADS


class _Silenced(Warning, metaclass=_MatchesInQuietThreads):
    """As a filter's category, every warning of a quiet thread."""


def _is_enabled(logger: logging.Logger, level: int) -> bool:
    return threading.get_ident() not in _QUIET_THREADS and _IS_ENABLED(logger, level)


@contextmanager
def quietly() -> Iterator[None]:
    """Drops this thread's log records and warnings. Other threads keep theirs."""
    logger: Any = logging.Logger
    filters: Any = warnings.filters
    ignore = ("ignore", None, _Silenced, None, 0)
    with _LOCK:
        _QUIET_THREADS.append(threading.get_ident())
        logger.isEnabledFor = _is_enabled
        filters.insert(0, ignore)
    try:
        yield
    finally:
        with _LOCK, suppress(ValueError):  # `resetwarnings` may have removed the filter.
            _QUIET_THREADS.remove(threading.get_ident())
            logger.isEnabledFor = _is_enabled if _QUIET_THREADS else _IS_ENABLED
            filters.remove(ignore)
