"""Savings that only a command can make, because it has the process to itself."""

import atexit
import os
import platform
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module

# coremltools imports each of these that is installed, for frontends that Pippin does not use.
_FRAMEWORKS = (
    *("executorch", "libsvm", "sklearn", "tensorflow", "xgboost"),
    *("scipy", "torch", "torchao", "torchaudio", "torchvision", "transformers"),
)


def import_coremltools_alone() -> None:
    """On a Mac, where running a package needs the whole of coremltools."""
    if platform.system() != "Darwin":
        return
    hidden = [name for name in _FRAMEWORKS if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        import_module("pippin.apple")
    finally:
        for name in hidden:
            del sys.modules[name]


def run_and_leave(command: Callable[[], None]) -> None:
    """Leaves after the exit handlers. Python would then spend a second freeing PyTorch."""
    status = 1

    @atexit.register
    def leave() -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):  # The command has reported it already.
                stream.flush()
        os._exit(status)

    try:
        command()
    except SystemExit as stop:
        status = int(stop.code or 0)
        raise
