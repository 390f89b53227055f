"""What keeps a model off the Neural Engine, or slows it there."""

from functools import partial

from pippin.checker.arithmetic import attention_scores
from pippin.checker.detectors.registry import in_function
from pippin.checker.detectors.shapes import listing
from pippin.checker.eligibility import INTEGERS, verdicts, whole_graph_obstacle
from pippin.checker.graph import (
    ATTENTION,
    Graph,
    is_constexpr,
    numbers,
    operand_type,
    result_type,
    size_of,
    tensor,
)
from pippin.checker.rules import Hit, Hits
from pippin.package.bandwidth import is_slow_to_stream
from pippin.package.constant import Constant
from pippin.package.program import Operation
from pippin.package.types import DType

MOST_WEIGHT_BYTES = 10**9
_FAILED_DEPTH = 35
_MANY_SCORES = 1 << 16
_LITTLE_ARITHMETIC = 10**6
_PADDED_WIDTH = 32
_QUICK_GROUP = 8


def costly_obstacles(graph: Graph, rule_id: str) -> Hits:
    """An op that is not eligible costs nothing at the graph's edge, if it only moves data."""
    for verdict in verdicts(graph):
        obstacle = verdict.obstacle
        if obstacle and obstacle.rule == rule_id and obstacle is not INTEGERS:
            if verdict.splits:
                yield Hit(f"it splits the graph, because of {obstacle.reason}", verdict.op)
            elif verdict.arithmetic and rule_id not in ("N-OPS", "N-SHAPE"):
                yield Hit(f"it is not eligible, because of {obstacle.reason}", verdict.op)


for _rule_id in ("N-FP16", "N-SHAPE", "N-RANK5", "N-DIM", "N-OPS", "N-WEIGHTS"):
    in_function(_rule_id)(partial(costly_obstacles, rule_id=_rule_id))


@in_function("N-SHAPE")
def range_inputs(graph: Graph) -> Hits:
    if ranged := graph.range_inputs:
        yield Hit(f"there are ranges for {listing(ranged)}")
    elif whole := whole_graph_obstacle(graph):
        yield Hit(f"the function has {whole.reason}")


@in_function("N-RANK5")
def rank5_caches(graph: Graph) -> Hits:
    for state in graph.states:
        if len(tensor(state).shape) == 5:
            yield Hit(f"state `{state.name}` is {tensor(state)}")


@in_function("N-LAYOUT")
def layouts(graph: Graph) -> Hits:
    for op in graph.of("conv", "matmul"):
        if len(result_type(op).shape) != 4:
            yield Hit(f"its result is {result_type(op)}", op)


@in_function("N-WIDTH")
def narrow_tensors(graph: Graph) -> Hits:
    for op in graph.of("conv", "linear", "matmul"):
        read = operand_type(op)
        if size_of(read, -1) == 1 and (read.size or 0) > 1:
            yield Hit(f"it reads {read}, which is padded to {_PADDED_WIDTH} times its size", op)


@in_function("N-STREAM")
def slow_weight_sizes(graph: Graph) -> Hits:
    for op in graph.of("linear", "conv"):
        weight = tensor(op.operand("weight"))
        if not (weight.size and weight.shape and graph.is_constant(op.operand("weight"))):
            continue
        maker = graph.producer(op.operand("weight"))
        stored = map(tensor, maker.operands()) if maker and is_constexpr(maker) else [weight]
        bits = max(stored, key=lambda each: each.size or 0).dtype.bits
        rows = weight.shape[0] or 1
        if is_slow_to_stream(rows, weight.size // rows, bits):
            yield Hit(f"its weight is {weight}, stored in {bits} bits", op)


@in_function("N-SIZE")
def weight_size(graph: Graph) -> Hits:
    """Each function is loaded and compiled by itself."""
    size = sum(each.nbytes for each in graph.users if isinstance(each, Constant))
    if size > MOST_WEIGHT_BYTES:
        yield Hit(f"the weights take {size / 1e9:.2f} GB")


@in_function("N-DEPTH")
def depth(graph: Graph) -> Hits:
    layers = sum(1 for _ in graph.of("softmax", ATTENTION))
    if graph.states and layers >= _FAILED_DEPTH:
        yield Hit(f"there are {layers} attention layers with state")


@in_function("N-SDPA")
def large_fused_attention(graph: Graph) -> Hits:
    large = [op for op in graph.of(ATTENTION) if attention_scores(op) >= _MANY_SCORES]
    if len(large) > 1:
        yield Hit(f"it is the first of {len(large)} large ones", large[0])


@in_function("N-SMALL")
def tiny_graph(graph: Graph) -> Hits:
    if len(graph.model.functions) > 1 and any(graph.of("gather")) and not any(graph.of("linear")):
        return  # A lookup that is set apart from a model's layers is meant for the CPU.
    total = sum(verdict.arithmetic for verdict in verdicts(graph))
    if total < _LITTLE_ARITHMETIC and not (graph.range_inputs or graph.enumerated_inputs):
        yield Hit(f"the function does about {total} arithmetic operations")


@in_function("N-ZERO-POINT")
def zero_points(graph: Graph) -> Hits:
    for op in graph.of("quantize", "dequantize"):
        if (points := numbers(op, "zero_point")) is not None and not points.any():
            yield Hit("its zero point is 0", op)


@in_function("N-SLOW-GPU")
def palettes_on_gpu(graph: Graph) -> Hits:
    for op in _of_products(graph, "constexpr_lut_to_dense"):
        yield Hit("palettes are slow on the GPU", op)


@in_function("N-SLOW-ANE")
def slow_on_neural_engine(graph: Graph) -> Hits:
    for op in _of_products(graph, "constexpr_blockwise_shift_scale"):
        if operand_type(op, "data").dtype in (DType.INT4, DType.UINT4):
            yield Hit("int4 is slower than a palette on the Neural Engine", op)
    for op in _of_products(graph, "constexpr_lut_to_dense"):
        tables, sizes = operand_type(op, "lut").shape[:-2], result_type(op).shape
        pairs = zip(tables, sizes, strict=False)
        if any(
            count and size and count > 1 and size < count * _QUICK_GROUP for count, size in pairs
        ):
            yield Hit("palettes for so few channels are slow on the Neural Engine", op)


def _of_products(graph: Graph, op_type: str) -> list[Operation]:
    """The ops of this type that give a product its weights."""
    products = ("linear", "conv", "matmul")
    return [op for op in graph.of(op_type) if any(u.type in products for u in graph.after(op))]
