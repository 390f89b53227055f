"""The detectors of the rules, filed by subject. Importing a module registers its own."""

from pippin.checker.detectors import (  # noqa: F401
    attention,
    encoding,
    indexing,
    interface,
    layers,
    pipelines,
    placement,
    precision,
    program,
    reductions,
    shapes,
    state,
)
from pippin.checker.detectors.registry import in_file, in_function, in_model

__all__ = ["in_file", "in_function", "in_model"]
