"""Spares Python's collector from walking, again and again, all that PyTorch has imported."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# By default a full collection may follow every 10 partial ones, and takes a third of a second.
_PARTIAL_COLLECTIONS = 1000


@contextmanager
def rare_full_collections() -> Iterator[None]:
    young, middle, old = gc.get_threshold()
    if old >= _PARTIAL_COLLECTIONS:
        yield
        return
    gc.set_threshold(young, middle, _PARTIAL_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)
