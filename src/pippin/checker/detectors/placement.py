"""What keeps a model off the Neural Engine, or slows it there."""

from functools import partial

from pippin.checker.arithmetic import attention_scores
from pippin.checker.detectors.registry import in_function, in_model
from pippin.checker.detectors.shapes import listing
from pippin.checker.eligibility import INTEGERS, verdicts
from pippin.checker.graph import (
    ATTENTION,
    Graph,
    is_constexpr,
    operand_type,
    result_type,
    size_of,
    tensor,
)
from pippin.checker.rules import Hit, Hits
from pippin.package.bandwidth import is_slow_to_stream
from pippin.package.program import Model

_MOST_BYTES = 10**9
_FAILED_DEPTH = 35
_MANY_SCORES = 1 << 16
_LITTLE_ARITHMETIC = 10**6
_PADDED_WIDTH = 32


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


@in_model("N-SIZE")
def weight_size(model: Model) -> Hits:
    if model.stages:
        yield from (hit for stage in model.stages for hit in weight_size(stage))
    elif (size := sum(constant.nbytes for constant in model.constants())) > _MOST_BYTES:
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
