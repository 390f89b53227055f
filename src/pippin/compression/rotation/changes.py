"""What a rewrite does to one weight and its bias."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch

from pippin.compression.formats import TORCH_FLOATS
from pippin.compression.rotation.bases import PLAIN, Basis, rotated
from pippin.compression.storage import DerivedConstant
from pippin.compression.weights import Weight
from pippin.package.constant import Constant

_SHORT_ROWS = 0.1
_MOST_ROW_SCALE = 32


@dataclass(frozen=True)
class Change:
    weight: Weight
    basis: Basis = PLAIN
    is_folded: bool = False
    """Whether its inputs arrive in that basis. Otherwise ops take them there."""
    row_block: int = 0
    """Its results are rotated, in blocks of this size."""
    evens_rows: bool = False
    """Whether its rows are given one length, and an op scales its results back."""

    @cached_property
    def constant(self) -> Constant:
        """The new weight, computed in pieces each time that it is read."""
        weight, old = self.weight, self.weight.constant

        def pieces() -> Iterator:
            start = 0
            for rows in self._matrices():
                if self.evens_rows:
                    rows = rows / self.row_scales[start : (start := start + len(rows)), None]
                yield weight.restored(rows.to(TORCH_FLOATS[old.dtype]))

        return DerivedConstant(old.dtype, old.shape, pieces, old.name)

    @cached_property
    def row_scales(self) -> torch.Tensor:
        """None is under 1, so that no result grows."""
        return scales_of(torch.cat([rows.norm(dim=1) for rows in self._matrices()]))

    def bias(self, old: torch.Tensor) -> torch.Tensor:
        new = rotated(old + self._shifted, self.row_block)
        return new / self.row_scales if self.evens_rows else new

    @cached_property
    def _shifted(self) -> torch.Tensor:
        if (shift := self.basis.shift) is None:
            return torch.zeros(())
        return torch.cat([rows @ shift for rows in self.weight.matrices()])

    def _matrices(self) -> Iterator[torch.Tensor]:
        for rows in self.weight.matrices(self.row_block or 1):
            rows = self.basis.weights(rows)
            yield rotated(rows.T, self.row_block).T if self.row_block else rows


def tally(changes: Iterable[Change]) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for each in changes:
        is_live = each.basis is not PLAIN and not each.is_folded
        counts["folded into weights"] += each.is_folded or bool(each.row_block)
        counts["at run time"] += is_live
        counts["with scaled rows"] += each.evens_rows
    return dict(+counts)


def scales_of(lengths: torch.Tensor) -> torch.Tensor:
    shortest = lengths.sort().values[int(len(lengths) * _SHORT_ROWS)]
    return (lengths / shortest).nan_to_num(1).clamp(1, _MOST_ROW_SCALE).half().float()
