"""PyTorch tensors as constants of a program, converted piece by piece as they are written."""

from collections.abc import Callable, Hashable, Iterator

import numpy as np
import torch

from pippin.errors import Mismatch
from pippin.lowering.unsupported import Unsupported
from pippin.package.constant import Constant
from pippin.package.types import DType
from pippin.sources.mapping import release

TORCH_DTYPES = {
    DType.BOOL: torch.bool,
    DType.INT32: torch.int32,
    DType.FP16: torch.float16,
    DType.FP32: torch.float32,
}
INT32 = torch.iinfo(torch.int32)


def logical_dtype(dtype: torch.dtype) -> DType:
    """The type that lowerings use for a dtype: bool, int32 or fp32."""
    if dtype == torch.bool:
        return DType.BOOL
    return DType.FP32 if dtype.is_floating_point else DType.INT32


def too_wide(subject: str) -> Unsupported:
    return Unsupported(
        f"{subject} does not fit int32, Core ML's widest integer",
        "Keep integers within 32 bits. As a sentinel, use torch.iinfo(torch.int32).max.",
        "integer-range",
    )


class TorchConstant(Constant):
    """A tensor that `compute` gives on demand, in PyTorch's own dtype, and is not kept."""

    def __init__(
        self,
        compute: Callable[[], torch.Tensor],
        dtype: DType,
        shape: tuple[int, ...],
        name: str = "",
    ) -> None:
        super().__init__(dtype, shape, name)
        self.compute = compute
        self.is_tied = False
        """Whether ops of several kinds read it, in any of a model's functions."""
        self.scaled: dict[Hashable, TorchConstant] = {}
        """Its multiples, so that functions which fold in the same scale still share a weight."""
        self._retyped = {dtype: self}

    def astype(self, dtype: DType) -> "TorchConstant":
        """This constant in another dtype: one object for each, so a shared weight stays shared."""
        if dtype not in self._retyped:
            self._retyped[dtype] = TorchConstant(self.compute, dtype, self.shape, self.name)
        return self._retyped[dtype]

    def require_fit(self) -> None:
        if self.dtype is DType.FP32 and self.size == 1:
            number = self.compute()
            if not number.is_meta and number.isfinite() and number.float().isinf():
                raise Unsupported(
                    f"the constant {number.item()} does not fit float32, Core ML's widest float",
                    "Compute in float32: call model.float().",
                )
        if self.dtype is not DType.INT32 or not self.size:
            return
        values = self.compute().cpu().numpy()
        for extreme in (int(values.min()), int(values.max())):
            if not INT32.min <= extreme <= INT32.max:
                raise too_wide(f"the constant {extreme}")

    def array(self) -> np.ndarray:
        return self._convert(self.compute())

    def chunks(self) -> Iterator[np.ndarray]:
        whole = torch.atleast_1d(self.compute())
        for rows in self.row_ranges():
            piece = self._convert(whole[rows])
            if self.dtype is DType.FP16:
                self._require_no_overflow(whole[rows], torch.from_numpy(piece))
            yield piece
            release(whole[rows])

    def _require_no_overflow(self, before: torch.Tensor, after: torch.Tensor) -> None:
        if not after.numel() or all(extreme.isfinite() for extreme in after.aminmax()):
            return
        if (after.isinf() & before.cpu().isfinite()).any():
            raise Mismatch(
                f"{self.name or 'A constant'} holds values too large for float16, whose largest is"
                ' 65504. Use precision="float32", or "auto" with verification on.'
            )

    def _convert(self, piece: torch.Tensor) -> np.ndarray:
        if piece.dtype is torch.bfloat16:  # PyTorch casts it quickly only to float32.
            piece = piece.float()
        return piece.to("cpu", TORCH_DTYPES[self.dtype]).contiguous().numpy(force=True)
