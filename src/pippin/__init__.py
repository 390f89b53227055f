"""Turn PyTorch models into Core ML packages, and prove them right on any machine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pippin.errors import Mismatch, PippinError, Refusal, Refused
from pippin.garbage import rare_full_collections

if TYPE_CHECKING:
    from pippin.capture.entries import Entry
    from pippin.checker import Finding, check
    from pippin.compression import Compression
    from pippin.conversion import Report, compress, convert, explain, verify
    from pippin.conversion.images import Image
    from pippin.generation import load_lm
    from pippin.lowering import Unsupported, decomposes, lowers
    from pippin.recipes.detectors import Detector
    from pippin.runtime import load

# Imported on first use, so that `import pippin` and `pippin --help` do not wait for PyTorch.
_HOMES = {
    "capture.entries": ["Entry"],
    "checker": ["Finding", "check"],
    "compression": ["Compression"],
    "conversion": ["Report", "compress", "convert", "explain", "verify"],
    "conversion.images": ["Image"],
    "generation": ["load_lm"],
    "lowering": ["Unsupported", "decomposes", "lowers"],
    "recipes.detectors": ["Detector"],
    "runtime": ["load"],
}

__all__ = [
    "Compression",
    "Detector",
    "Entry",
    "Finding",
    "Image",
    "Mismatch",
    "PippinError",
    "Refusal",
    "Refused",
    "Report",
    "Unsupported",
    "check",
    "compress",
    "convert",
    "decomposes",
    "explain",
    "load",
    "load_lm",
    "lowers",
    "verify",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            with rare_full_collections():
                return getattr(import_module(f"pippin.{home}"), name)
    raise AttributeError(f"module 'pippin' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
