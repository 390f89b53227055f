"""Ops that pick, place and rearrange elements."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from pippin.checker.detectors.registry import in_function
from pippin.checker.graph import (
    Graph,
    conflict,
    integers,
    numbers,
    operand_type,
    result_type,
    size_of,
    tensor,
    word,
)
from pippin.checker.rules import Hit, Hits
from pippin.package.flow import GATHERS, RESHAPES, SCATTERS, VIEWS
from pippin.package.program import Operation
from pippin.package.types import DType, Target


@in_function("H-EMPTY")
def empty_operands(graph: Graph) -> Hits:
    for op in graph.of("concat", "resize"):
        for operand in op.inputs["values" if op.type == "concat" else "x"]:
            if 0 in tensor(operand).shape:
                yield Hit(f"it is given the empty tensor {tensor(operand)}", op)


@in_function("H-SLICEUPD")
def update_shapes(graph: Graph) -> Hits:
    for op in graph.of("slice_update"):
        update, wanted = operand_type(op, "update"), _slice_shape(op)
        if update.ranked and (not update.shape or conflict(update.shape, wanted)):
            sizes = ", ".join("?" if size is None else str(size) for size in wanted)
            yield Hit(f"it writes {update} to a slice of shape [{sizes}]", op)


def _slice_shape(op: Operation) -> tuple[int | None, ...]:
    begin, end, stride, begin_mask, end_mask, squeeze_mask = (
        dict(enumerate(integers(op, name)))
        for name in ("begin", "end", "stride", "begin_mask", "end_mask", "squeeze_mask")
    )
    shape: list[int | None] = []
    for axis, size in enumerate(operand_type(op).shape):
        if squeeze_mask.get(axis):
            continue
        bounds = [(begin, begin_mask), (end, end_mask)]
        if size is None or not all(axis in values or mask.get(axis) for values, mask in bounds):
            shape.append(None)
        else:
            start, stop = (None if mask.get(axis) else values[axis] for values, mask in bounds)
            shape.append(len(range(size)[start : stop : stride.get(axis) or 1]))
    return tuple(shape)


@in_function("H-PAD-MODE")
def padding_modes(graph: Graph) -> Hits:
    for op in graph.of("pad"):
        amounts, mode = integers(op, "pad"), word(op, "mode")
        if mode in ("reflect", "replicate") and any(amounts[:-4]):
            yield Hit(f"it pads by {amounts} in mode `{mode}`", op)


@in_function("H-PAD-DYN")
def computed_padding(graph: Graph) -> Hits:
    for op in graph.of("pad"):
        if not graph.is_constant(op.operand("pad")) and len(operand_type(op).shape) > 1:
            yield Hit(f"it pads {operand_type(op)} by computed amounts", op)


@in_function("H-GATHER-5D")
def scalar_gathers(graph: Graph) -> Hits:
    for op in graph.of("gather"):
        if len(operand_type(op).shape) == 5 and not operand_type(op, "indices").shape:
            yield Hit(f"it takes a scalar index into {operand_type(op)}", op)


@in_function("H-SQUEEZE")
def squeezed_axes(graph: Graph) -> Hits:
    for op in graph.of("squeeze"):
        for axis in integers(op, "axes"):
            if size_of(operand_type(op), axis) not in (1, None):
                yield Hit(f"it squeezes axis {axis} of {operand_type(op)}", op)


@in_function("H-DATADEP")
def data_dependent_shapes(graph: Graph) -> Hits:
    for op in graph.of("non_zero"):
        yield Hit("its result's shape depends on the data", op)
    for op in graph.of("reduce_argmax", "reduce_argmin"):
        if len(operand_type(op).shape) == 1 and graph.producer(op.operand("x"), *RESHAPES):
            yield Hit("it reads a flattened tensor", op)


@in_function("W-INDEX")
def constant_indices(graph: Graph) -> Hits:
    for op in graph.of(*GATHERS, *SCATTERS):
        indices = numbers(op, "indices")
        if indices is None or not indices.size:
            continue
        if graph.target >= Target.IOS17 and indices.min() < 0:
            yield Hit(f"it has the negative index {indices.min()}", op)
        sizes = _indexed_sizes(op)
        columns = np.atleast_1d(indices).T if op.type.endswith("_nd") else [indices]
        for column, size in zip(columns, sizes, strict=False):
            if size is not None and column.max().item() >= size:
                yield Hit(f"it has the index {column.max()} on an axis of size {size}", op)


def _indexed_sizes(op: Operation) -> tuple[int | None, ...]:
    """The sizes of the axes that a gather's or scatter's indices run over."""
    data = operand_type(op, "x" if op.type in GATHERS else "data")
    if op.type.endswith("_nd"):
        return data.shape[sum(integers(op, "batch_dims")) :][
            : size_of(operand_type(op, "indices"), -1)
        ]
    return (size_of(data, sum(integers(op, "axis"))),)


@in_function("W-INT16")
def narrowed_integers(graph: Graph) -> Hits:
    indexed: defaultdict[Operation, list[int | None]] = defaultdict(list)
    for gather in graph.of(*GATHERS):
        for op in _index_preparation(graph, gather):
            indexed[op] += _indexed_sizes(gather)
    for op in graph.of("cast"):
        dtype, sizes = result_type(op).dtype, indexed.get(op, [None])
        if operand_type(op).dtype is DType.INT32 and dtype in (DType.INT16, DType.UINT16):
            if (longest := max(filter(None, sizes), default=0)) > np.iinfo(dtype.numpy).max + 1:
                yield Hit(f"it narrows indices to {dtype} for an axis of size {longest}", op)
            elif None in sizes:
                yield Hit(f"it narrows int32 values to {dtype}", op, certain=False)


def _index_preparation(graph: Graph, gather: Operation) -> Iterator[Operation]:
    """The ops that pass indices on, with the `select` by which coremltools wraps negative ones."""
    indices = gather.operand("indices")
    while op := graph.producer(indices, *VIEWS, "cast", "select"):
        yield op
        indices = op.operand("a" if op.type == "select" else "x")


@in_function("W-SLICE-NEG")
def backward_slices(graph: Graph) -> Hits:
    for op in graph.of("slice_update"):
        begin, end = integers(op, "begin"), integers(op, "end")
        if begin and end and max(begin + end) < 0:
            yield Hit(f"its bounds are {begin} and {end}", op)
    for op in graph.of("slice_by_index"):
        if result_type(op).size == 1 and min(stride := integers(op, "stride"), default=1) < 0:
            yield Hit(f"it steps by {stride} to a single element", op)


@in_function("W-SQUEEZEMASK")
def squeezing_slices(graph: Graph) -> Hits:
    for op in graph.of("slice_by_index"):
        dropped = integers(op, "squeeze_mask")
        takes_layer = graph.producer(op.operand("x"), "read_state") and not any(dropped[1:])
        if any(dropped) and not takes_layer:
            yield Hit("it drops an axis with `squeeze_mask`", op)


@in_function("W-RESHAPE0")
def zeros_in_shapes(graph: Graph) -> Hits:
    for op in graph.of("reshape"):
        if 0 in (shape := integers(op, "shape")):
            changes_rank = len(shape) != len(operand_type(op).shape)
            yield Hit(f"it reshapes {operand_type(op)} to {shape}", op, certain=changes_rank)


@in_function("W-RANK0-EXPAND")
def expanded_scalars(graph: Graph) -> Hits:
    for op in graph.of("expand_dims"):
        binary = graph.producer(op.operand("x"), "add", "sub", "mul", "real_div", "floor_div")
        if binary and operand_type(op).ranked and not operand_type(op).shape:
            yield Hit(f"it expands the scalar result of `{binary.type}`", op)


@in_function("W-TIES")
def orderings(graph: Graph) -> Hits:
    for op in graph.of("reduce_argmax", "reduce_argmin", "argsort"):
        yield Hit("equal values may come in any order", op)
