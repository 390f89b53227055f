"""Reading by index."""

from typing import Any

from torch import ops

from pippin.lowering.builder import Builder
from pippin.lowering.registry import lowers
from pippin.lowering.value import Value

aten = ops.aten


@lowers(aten.embedding)
def embedding(b: Builder, table: Value, indices: Value, *_: Any) -> Value:
    return b.emit("gather", x=table, indices=indices, axis=0)
