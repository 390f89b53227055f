"""A PyTorch kernel for each MIL op, filed by subject. Importing a module registers its ops."""

from pippin.runtime.ops import (  # noqa: F401
    activations,
    compression,
    control,
    convolution,
    elementwise,
    heads,
    indexing,
    linear,
    lists,
    normalization,
    recurrent,
    reductions,
    resizing,
    sampling,
    shapes,
    slicing,
)
from pippin.runtime.ops.registry import KERNELS, find

__all__ = ["KERNELS", "find"]
