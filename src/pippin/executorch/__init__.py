"""Pippin as the compiler behind ExecuTorch's Core ML delegate."""

from pippin.errors import PippinError
from pippin.quiet import quietly


class MissingExtra(PippinError, ImportError):
    """An optional part of Pippin is not installed."""


try:
    with quietly():
        from pippin.executorch.partitioner import Partitioner, localize_sizes
        from pippin.executorch.running import Program
        from pippin.executorch.specs import compile_specs
except ModuleNotFoundError as error:
    if not str(error.name).startswith("executorch"):
        raise
    raise MissingExtra(
        "This needs ExecuTorch. Install it with: pip install 'pippin[executorch]'"
    ) from None

__all__ = ["Partitioner", "Program", "compile_specs", "localize_sizes"]
