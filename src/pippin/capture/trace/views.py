"""Which results share memory with an operand, and how a write to one reaches that operand."""

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, fx

from pippin.capture.movement import CASTS, COPIES, RESHAPES, SPLITS, TRANSPOSES
from pippin.capture.nodes import arguments_of, operator_of, traced_size
from pippin.capture.origins import refusal_of
from pippin.capture.trace.internals import (
    DispatchKey,
    OpOverload,
    detect_fake_mode,
    enable_python_dispatcher,
    pytree,
)
from pippin.errors import Refused

aten = torch.ops.aten

_DROPOUTS = {aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout}
_KEEP_ORDER = _DROPOUTS | RESHAPES | COPIES | CASTS
_SCATTERS = {aten.slice: aten.slice_scatter.default, aten.select: aten.select_scatter.default}
_CONJUGATES = {aten.conj, aten._conj, aten.mH, aten.matrix_H, aten.adjoint, aten._neg_view}


class GraphEditor:
    """Adds calls to a graph, before the node `at` and with its origin."""

    at: fx.Node

    def __init__(self) -> None:
        self._examples: dict[Hashable, Any] = {}

    def call(self, op: Any, *args: Any, like: fx.Node | None = None, **kwargs: Any) -> fx.Node:
        graph = self.at.graph
        with graph.inserting_before(self.at):
            node = graph.call_function(op, args, kwargs)
        example = like.meta["val"] if like else self.example(op, args, kwargs)
        node.meta = self.at.meta | {"val": example}
        return node

    def example(self, op: Any, args: Any, kwargs: Any) -> Any:
        """The fake result of a call on nodes. Repeated blocks share their fake operands."""
        key = op, repr(fx.map_arg((args, kwargs), lambda node: id(node.meta["val"])))
        if key not in self._examples:
            args, kwargs = fx.map_arg((args, kwargs), lambda node: node.meta["val"])
            fake_mode = detect_fake_mode(pytree.tree_leaves(self.at.meta["val"]) + list(args))
            with fake_mode, enable_python_dispatcher():  # type: ignore[union-attr]
                # The operands are kept, so that no other object takes their ids.
                self._examples[key] = op(*args, **kwargs), args, kwargs
        return self._examples[key][0]

    def viewed(self, node: fx.Node) -> fx.Node | None:
        """The operand whose memory this result shares."""
        op, source = node.target, next(iter(node.args), None)
        if not isinstance(source, fx.Node):
            return None
        if op is operator.getitem:
            return source if self.viewed(source) else None
        if not isinstance(op, OpOverload) or not isinstance(source.meta.get("val"), Tensor):
            return None
        if operator_of(node) in _DROPOUTS:
            # Eager PyTorch returns the operand itself, though its tracer makes a copy.
            return None if all(node.args[1:3]) else source
        if not op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd):
            return source if op.is_view else None
        if node.meta.get("unbacked_bindings") or not _tensors(node.meta.get("val")):
            return source if op.is_view else None
        # Whether `reshape`, `to` or `dropout` copies depends on its operand.
        self.at = node
        memory = source.meta["val"].untyped_storage()
        results = _tensors(self.example(op, node.args, node.kwargs))
        return source if any(item.untyped_storage() is memory for item in results) else None

    def repeat(self, view: fx.Node, whole: fx.Node, is_alike: bool = True) -> fx.Node:
        """The same view of another tensor."""
        like = view if is_alike else None
        return self.call(view.target, whole, *view.args[1:], like=like, **view.kwargs)

    def write_back(self, views: list[fx.Node], whole: fx.Node, part: fx.Node) -> fx.Node:
        """`whole` with `part` where a view lies: one call, or a split and the choice of a piece."""
        view, op = views[0], operator_of(views[0])
        before, after = whole.meta["val"], part.meta["val"]
        options = arguments_of(view)
        if op in (aten.view_as_real, aten.view_as_complex):
            other = aten.view_as_complex if op is aten.view_as_real else aten.view_as_real
            return self.call(other.default, part, like=whole)
        self._require_followable(view, before, after)
        if op in _KEEP_ORDER:
            is_same = str(before.shape) == str(after.shape)
            return part if is_same else self.call(aten.reshape_as.default, part, whole, like=whole)
        if op in TRANSPOSES:
            return self.call(view.target, part, *view.args[1:], like=whole)
        if op is aten.permute:
            order = [axis % before.ndim for axis in options["dims"]]
            inverse = [order.index(axis) for axis in range(before.ndim)]
            return self.call(aten.permute.default, part, inverse, like=whole)
        if op in _SCATTERS:
            return self.call(_SCATTERS[op], whole, part, *list(options.values())[1:], like=whole)
        if op is aten.unbind:
            place = options["dim"], views[1].args[1]
            return self.call(aten.select_scatter.default, whole, part, *place, like=whole)
        if bounds := _bounds(views, options):
            return self.call(
                aten.slice_scatter.default, whole, part, options["dim"], *bounds, like=whole
            )
        return self.write_by_position(views, whole, part)

    def write_by_position(self, views: list[fx.Node], whole: fx.Node, part: fx.Node) -> fx.Node:
        """Writes through any views, by applying them to a tensor of positions."""
        for view in views:
            self._require_followable(view, whole.meta["val"], part.meta["val"])
        count = whole.meta["val"].numel()
        if isinstance(count, torch.SymInt):
            count = self.call(aten.sym_numel.default, whole)
        positions = self.call(aten.reshape_as.default, self.call(aten.arange.default, count), whole)
        for view in views:
            positions = self.repeat(view, positions, is_alike=False)
        flat, positions, part = (
            self.call(aten.reshape.default, x, [-1]) for x in (whole, positions, part)
        )
        written = self.call(aten.index_put.default, flat, [positions], part, like=flat)
        return self.call(aten.reshape_as.default, written, whole, like=whole)

    def _require_followable(self, view: fx.Node, before: Tensor, after: Tensor) -> None:
        op = operator_of(view)
        is_reread = before.dtype != after.dtype or op in _CONJUGATES
        if is_reread or (op is aten.as_strided and not _is_whole(before)):
            reason = f"it writes through {op}, which Pippin cannot follow"
            raise Refused(
                [refusal_of(self.at, reason, "Compute a new tensor instead.", "mutation")]
            )


def repeats_elements(view: fx.Node) -> bool:
    """Whether several of its entries may be one element of memory, as after `expand`."""
    tensor = view.meta.get("val")
    if not isinstance(tensor, Tensor) or 0 in map(traced_size, tensor.shape):
        return False
    axes = zip(tensor.stride(), tensor.shape, strict=True)
    span = 1
    for stride, size in sorted(tuple(map(traced_size, axis)) for axis in axes):
        if size > 1 and stride < span:
            return True
        span += stride * (size - 1)
    return False


def _bounds(views: list[fx.Node], options: dict[str, Any]) -> tuple[int, int] | None:
    """Where a view that is a slice by another name begins and ends, if that is fixed."""
    if operator_of(views[0]) in SPLITS:
        pieces = views[0].meta["val"][: views[1].args[1] + 1]  # type: ignore[operator]
        *earlier, length = (piece.shape[options["dim"]] for piece in pieces)
        start = sum(earlier)
    elif operator_of(views[0]) is aten.narrow:
        start, length = options["start"], options["length"]
    else:
        return None
    is_fixed = type(start) is int and type(length) is int and start >= 0
    return (start, start + length) if is_fixed else None


def _is_whole(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.storage_offset() == 0


def _tensors(example: Any) -> list[Tensor]:
    return [item for item in pytree.tree_leaves(example) if isinstance(item, Tensor)]
