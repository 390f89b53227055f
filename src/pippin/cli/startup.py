"""Savings that only a command can make, because it has the process to itself."""

import atexit
import gc
import sys
from importlib import import_module

# coremltools imports each of these that is installed, for frontends that Pippin does not use.
_FRAMEWORKS = (
    *("executorch", "libsvm", "sklearn", "tensorflow", "xgboost"),
    *("scipy", "torch", "torchao", "torchaudio", "torchvision", "transformers"),
)


def import_coremltools_alone() -> None:
    hidden = [name for name in _FRAMEWORKS if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        import_module("pippin.apple")
    finally:
        for name in hidden:
            del sys.modules[name]


def skip_collecting_at_exit() -> None:
    """Python would spend a second freeing PyTorch's objects one by one."""
    atexit.register(gc.freeze)
