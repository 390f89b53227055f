"""Turn PyTorch models into Core ML packages, and prove them right on any machine."""

from importlib import import_module
from typing import Any

from pippin.errors import Mismatch, PippinError, Refusal, Refused

# Imported on first use, so that `import pippin` and `pippin --help` do not wait for PyTorch.
_HOMES = {
    "Entry": "pippin.capture.entries",
    "Finding": "pippin.checker",
    "Image": "pippin.conversion.images",
    "Unsupported": "pippin.lowering",
    "decomposes": "pippin.lowering",
    "lowers": "pippin.lowering",
    "verify": "pippin.conversion",
    "check": "pippin.checker",
    "compress": "pippin.conversion",
    "Compression": "pippin.compression",
    "convert": "pippin.conversion",
    "explain": "pippin.conversion",
    "load": "pippin.runtime",
    "load_lm": "pippin.generation",
}

__all__ = ["Mismatch", "PippinError", "Refusal", "Refused"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pippin' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, *_HOMES]
