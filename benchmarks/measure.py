"""Times one piece of work in this process, apart from the third-party imports that it causes."""

import importlib._bootstrap
import json
import resource
import sys
import time
from contextlib import contextmanager


def peak_bytes():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


@contextmanager
def measured():
    """Prints one line of JSON: the figures, with whatever the caller adds to the yielded dict."""
    load = importlib._bootstrap._find_and_load
    importing, depth = 0.0, 0

    def timed_load(name, *rest):
        nonlocal importing, depth
        if depth or name.partition(".")[0] == "pippin":
            return load(name, *rest)
        depth, start = 1, time.perf_counter()
        try:
            return load(name, *rest)
        finally:
            depth, importing = 0, importing + time.perf_counter() - start

    figures = {}
    importlib._bootstrap._find_and_load = timed_load
    start = time.perf_counter()
    try:
        yield figures
    finally:
        importlib._bootstrap._find_and_load = load
    figures["seconds"] = round(time.perf_counter() - start - importing, 2)
    figures["peak_gb"] = round(peak_bytes() / 1e9, 2)
    print(json.dumps(figures))
