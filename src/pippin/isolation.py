"""Keeps a conversion from leaving a mark on the process, or on its other threads."""

import logging
import random
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from pippin.garbage import rare_full_collections

_LOCK = threading.RLock()


@contextmanager
def isolated() -> Iterator[None]:
    """Admits one thread at a time, since PyTorch keeps the state of a trace in globals.

    Random generators, warning filters and root log handlers are put back, unless another thread
    may have used them meanwhile: it would draw the same numbers again.
    """
    with _LOCK, rare_full_collections():
        was_alone = threading.active_count() == 1
        python, numpy, pytorch = random.getstate(), np.random.get_state(), torch.get_rng_state()
        filters, handlers = list(warnings.filters), list(logging.root.handlers)
        try:
            yield
        finally:
            if was_alone:
                random.setstate(python)
                np.random.set_state(numpy)
                torch.set_rng_state(pytorch)
                warnings.filters[:] = filters  # type: ignore[index]
                logging.root.handlers[:] = handlers


@contextmanager
def patched_in_this_thread(
    owner: Any, name: str, replacement: Callable[..., Any]
) -> Iterator[None]:
    """Replaces a function of a module. Other threads, and later callers, get the original."""

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        # Dynamo, which traces the branches of `torch.cond`, knows the original and no thread ids.
        is_here = not torch.compiler.is_dynamo_compiling() and threading.get_ident() == thread
        return (replacement if is_here else original)(*args, **kwargs)

    with _LOCK:
        original, thread = getattr(owner, name), threading.get_ident()
        setattr(owner, name, dispatch)
        try:
            yield
        finally:
            setattr(owner, name, original)
            thread = 0
