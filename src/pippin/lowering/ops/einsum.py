"""`einsum`, as one matrix product for each pair of operands."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import ops

from pippin.lowering import shapes
from pippin.lowering.builder import Builder
from pippin.lowering.ops.products import matmul
from pippin.lowering.ops.reductions import reduce
from pippin.lowering.registry import lowers
from pippin.lowering.value import Size, Value
from pippin.package.types import MAX_RANK

aten = ops.aten

# A letter, or for an axis under an ellipsis, its distance from the last such axis.
Label = str | int


class Term(NamedTuple):
    value: Value
    labels: list[Label]

    def sizes(self, labels: Iterable[Label]) -> list[Size]:
        found = dict(zip(self.labels, self.value.shape, strict=True))
        return [found.get(label, 1) for label in labels]

    def arranged(self, labels: Sequence[Label]) -> Value:
        """With its axes in this order, and an axis of size 1 for each label that it lacks."""
        order = [self.labels.index(label) for label in labels if label in self.labels]
        return shapes.reshape(shapes.permute(self.value, order), self.sizes(labels))

    def summed(self, kept: Iterable[Label]) -> "Term":
        labels = [label for label in self.labels if label in kept]
        axes = [axis for axis, label in enumerate(self.labels) if label not in labels]
        if all(self.value.shape[axis] == 1 for axis in axes):
            return Term(shapes.reshape(self.value, self.sizes(labels)), labels)
        return Term(reduce(self.value, "reduce_sum", axes), labels)


@lowers(aten.einsum)
def einsum(b: Builder, equation: str, operands: list[Value], *, path: Any) -> Value:
    return contract(equation, *operands)


@lowers(aten.bilinear)
def bilinear(b: Builder, x: Value, y: Value, weight: Value, bias: Value | None) -> Value:
    return contract("...i,oij,...j->...o", x, weight, y) + (0 if bias is None else bias)


def contract(equation: str, *operands: Value) -> Value:
    sources, arrow, target = equation.replace(" ", "").partition("->")
    terms = [
        Term(x, _labels(subscripts, x.rank - len(subscripts.replace("...", ""))))
        for x, subscripts in zip(operands, sources.split(","), strict=True)
    ]
    if any(len(set(term.labels)) < len(term.labels) for term in terms):
        return NotImplemented
    if not arrow:
        once = (letter for letter in sources if letter.isalpha() and sources.count(letter) == 1)
        target = "..." + "".join(sorted(once))
    hidden = {label for term in terms for label in term.labels if isinstance(label, int)}
    wanted = _labels(target, len(hidden))

    # An axis that only broadcasts is no axis at all.
    wide = {label for term in terms for label in term.labels if term.sizes([label]) != [1]}
    total, *rest = (
        term.summed([c for c in term.labels if c not in wide or term.sizes([c]) != [1]])
        for term in terms
    )
    while rest:
        term = rest.pop(0)
        total = _pair(total, term, [*wanted, *(label for later in rest for label in later.labels)])
    return total.summed(wanted).arranged(wanted)


def _labels(subscripts: str, hidden: int) -> list[Label]:
    before, ellipsis, after = subscripts.partition("...")
    return [*before, *(range(-hidden, 0) if ellipsis else ()), *after]


def _pair(x: Term, y: Term, kept: list[Label]) -> Term:
    x, y = x.summed([*kept, *y.labels]), y.summed([*kept, *x.labels])
    ordered = [label for label in dict.fromkeys(kept) if label in x.labels or label in y.labels]
    inner = [label for label in x.labels if label not in kept]
    if not inner:
        return Term(x.arranged(ordered) * y.arranged(ordered), ordered)
    free = [label for label in ordered if (label in x.labels) != (label in y.labels)]
    if not y.value.is_constant and (x.value.is_constant or (free and free[0] in y.labels)):
        x, y = y, x
    batch = [label for label in ordered if label not in free]
    rows, columns = ([label for label in term.labels if label in free] for term in (x, y))

    leading = [[label] for label in batch] if len(batch) + 2 <= MAX_RANK else [batch]
    if not batch and 1 < len(rows) < MAX_RANK:
        left = _grouped(x, [*([label] for label in rows), inner])
    else:
        left = _matrices(x, leading, rows, inner)
    product = matmul(left.builder, left, _matrices(y, leading, inner, columns))
    shape = [*x.sizes([*batch, *rows]), *y.sizes(columns)]
    return Term(shapes.reshape(product, shape), [*batch, *rows, *columns])


def _matrices(
    term: Term, leading: list[list[Label]], rows: list[Label], columns: list[Label]
) -> Value:
    """An operand as a batch of matrices. Any transpose comes last, for `matmul` to absorb."""
    if term.labels[len(term.labels) - len(rows + columns) :] == columns + rows:
        return shapes.transpose(_grouped(term, [*leading, columns, rows]), -2, -1)
    return _grouped(term, [*leading, rows, columns])


def _grouped(term: Term, groups: list[list[Label]]) -> Value:
    arranged = term.arranged([label for group in groups for label in group])
    return shapes.reshape(arranged, [math.prod(term.sizes(group)) for group in groups])
