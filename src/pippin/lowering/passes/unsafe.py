"""The ops that stay in fp32 for reasons that the graph shows, with nothing run."""

from collections.abc import Iterable, Iterator

import numpy as np

from pippin.lowering.bounds import AVERAGING, SELECTING, Bounds, terms
from pippin.lowering.lowered import Lowered
from pippin.lowering.passes.masks import masking_operations
from pippin.lowering.passes.plan import LARGEST_HALF, SMALLEST_HALF, weights_of
from pippin.package.constant import Constant
from pippin.package.flow import MOVES, Flow
from pippin.package.program import Operand, Operation, Variable
from pippin.package.types import DType, TensorType

# fp16 holds every integer up to this.
_LARGEST_WHOLE = 2048
# Nearer than this to a pole, an op magnifies the rounding of its operand.
_NEAR_POLE = 1 / 16
# Over this many terms, a sum of magnitudes is near zero only if they all are.
_MANY_TERMS = 8
# What may go to fp32 whole, weights included: a small model, or a few layers such as an STFT.
_FEW_WEIGHTS, _FEW_LAYERS, _WEIGHTS_OF_FEW_LAYERS = 1 << 18, 4, 1 << 23

_NORMS = ("layer_norm", "instance_norm", "l2_norm")
_ROOTS = ("rsqrt", "sqrt")
_POLES_AT_ZERO = (*_ROOTS, "log", "inverse", "pow", "real_div", "floor_div", "mod")
_OTHER_POLES = ("tan", "atanh", "acos", "asin", "reduce_log_sum")
_EXPONENTIALS = ("exp", "exp2", "sinh", "cosh", "reduce_prod")
_SQUASHING = (*_NORMS, "softmax", "sigmoid", "sigmoid_hard", "tanh", "erf", "sin", "cos", "relu6")
_LOSSLESS = (
    *SELECTING, "relu", "relu6", "abs", "cast", "shape", "reduce_argmax", "reduce_argmin",
    "quantize", "dequantize",
)  # fmt: skip
# Their results are as accurate as their operands, relative to the whole tensor.
_WELL_CONDITIONED = (
    *_NORMS, *AVERAGING, "add", "batch_norm", "clip", "softmax", "sigmoid", "tanh", "gelu", "silu",
    "leaky_relu", "prelu", "elu",
)  # fmt: skip
_AFFINE = (*AVERAGING, "add", "sub", "mul", "real_div", "batch_norm", "clip")


class Hazards:
    def __init__(self, lowered: Lowered) -> None:
        self._lowered = lowered
        self.flow = flow = Flow(lowered.function.block)
        self.bounds = Bounds(lowered.function, flow, lowered.bounds)
        self._masking = masking_operations(flow)
        weighted = {op for op in flow.ops if weights_of(op) or op.type.endswith("_attention")}
        downstream = flow.descendants(weighted)
        self._layers = weighted | {op for op in downstream if op.type == "matmul"}
        # A cache is fp16, so it gives and takes values as a layer does.
        self._exact_writes = [
            op for op in flow.ops if op.type == "write_state" and op in lowered.exact
        ]
        held = {op.operand("input") for op in self._exact_writes}
        accesses = (op for op in flow.ops if op.type in ("read_state", "write_state"))
        self._layers.update(op for op in accesses if op.operand("input") not in held)
        # Stopping at a norm keeps a residual stream from following its last op into fp32.
        norms = (op for op in downstream if op.type in _NORMS)
        self._rounded = self._layers.union(norms)

    def certain(self) -> set[Operation]:
        """Where fp16 is known to go wrong: unfit constants, large integers, and roots of sums."""
        unfit = [op for op in self.flow.ops if self._has_unfit_constant(op)]
        roots = [op for op in self.flow.ops if op.type in _ROOTS and self._is_near_pole(op)]
        guards = [op for op in unfit if op.type not in ("mul", "real_div", "select")]
        # Boxes are moved far apart by class, and ranked by their scores.
        suppressions = (op for op in self.flow.ops if op.type == "non_maximum_suppression")
        return {
            *self._lowered.exact,
            *self._feeding(suppressions),
            *self._feeding(filter(self._takes_ids_from_floats, self.flow.ops)),
            *self._on_large_integers(),
            *self._feeding([*guards, *roots]),
            *self._until_squashed(unfit),
            *self._next_to(roots),
        }

    def unproven(self) -> set[Operation]:
        """Exponentials and ops with a pole, unless bounds keep their operands safe."""
        poles = list(filter(self._is_near_pole, self.flow.ops))
        explosive = [
            op
            for op in self.flow.ops
            if op.type in _EXPONENTIALS and self.bounds[op.outputs[0]].largest > _LARGEST_WHOLE
        ]
        reciprocals = (op for op in poles if self._is_reciprocal(op))
        found = {*self._feeding(poles), *self._until_squashed(explosive)}
        found |= self._next_to(reciprocals)
        for pole in poles:
            if pole_input := self.flow.producer(_pole_operand(pole)):
                found |= self._cone_if_cheap([pole_input]) if self._cancels(pole_input) else set()
        return found

    def outside_layers(self) -> set[Operation]:
        """Code before the first layer, after the last, and on state: fp32 costs one cast there."""
        flow = self.flow
        after_layer, before_layer = flow.descendants(self._layers), flow.ancestors(self._layers)
        head = (op for op in flow.ops if op not in after_layer and op in before_layer)
        wide = self._feeding(op for op in head if not self._is_safe_on_inputs(op))
        tail = [op for op in flow.ops if op not in before_layer]
        magnifying = (op for op in tail if op.type not in (*_LOSSLESS, *_WELL_CONDITIONED))
        needed = flow.ancestors(magnifying, lambda op: op not in before_layer)

        def is_rounded(x: Operand) -> bool:
            producer = flow.producer(x)
            is_computed = producer in after_layer and producer not in wide
            return is_computed or self._is_modest(x)

        for op in tail:
            is_harmless = op.type in _LOSSLESS or op not in needed
            if not (op in after_layer and is_harmless and all(map(is_rounded, _floats(op)))):
                wide.add(op)
        wide |= self._feeding(op for op in wide if op not in after_layer)
        growing = self._on_accumulators()
        wide |= growing | self._cone_if_cheap(growing) | self._cone_if_cheap(self._exact_writes)
        # No sample bounds what is scaled by an id or a count.
        scaled = flow.descendants(
            (op for op in self._on_large_integers() if not self._squashes(op)),
            lambda op: not self._squashes(op),
        )
        weights = (weight.size for op in scaled for weight in weights_of(op))
        return wide | (scaled if sum(weights) <= _FEW_WEIGHTS else set())

    def _on_accumulators(self) -> set[Operation]:
        """A sum or counter in state has no bound, nor has what follows until it is squashed."""
        states = self._lowered.accumulators
        reads = [
            op
            for op in self.flow.ops
            if op.type == "read_state" and op.operand("input").name in states
        ]

        def carries_count(op: Operation) -> bool:
            """A counter is joined from its digits, and is harmless until it becomes a float."""
            is_digit = op in self._lowered.exact or (op.type == "cast" and not _casts_integer(op))
            return any(_is_integer(x) or (is_digit and _is_float(x)) for x in op.outputs)

        reads += filter(_casts_integer, self.flow.descendants(reads, carries_count))
        return self.flow.descendants(reads, lambda op: not self._squashes(op))

    def _takes_ids_from_floats(self, op: Operation) -> bool:
        """Whether it casts part of a float input to the indices of a lookup."""
        if op.type != "cast" or not (_is_integer(op.outputs[0]) and _is_float(op.operand("x"))):
            return False
        is_lookup = any(each.type.startswith("gather") for each in self.flow.after(op))
        return is_lookup and all(x is op or x.type in MOVES for x in self.flow.ancestors([op]))

    def _on_large_integers(self) -> set[Operation]:
        holders = (
            op
            for op in self.flow.ops
            if any(map(self._may_be_large, (*op.operands(), *op.outputs)))
        )
        found = {op for op in holders if op not in self._masking}
        return (found | self._until_squashed(found)) - self._masking

    def _may_be_large(self, operand: Operand) -> bool:
        found = self.bounds[operand] if _is_float(operand) else None
        if found is None or not found.is_whole or found.largest <= _LARGEST_WHOLE:
            return False
        return isinstance(operand, Variable) or not _fits_half(operand)

    def _has_unfit_constant(self, op: Operation) -> bool:
        # A layer's weights are not read before they are written, and are checked then.
        if op in self._layers or op.type in _NORMS:
            return False
        constants = (x for x in op.operands() if isinstance(x, Constant) and _is_float(x))
        return any(_changes_in_kind(each, op, op in self._masking) for each in constants)

    def _is_near_pole(self, op: Operation) -> bool:
        if op.type not in _POLES_AT_ZERO or not _is_float(op.outputs[0]):
            return op.type in _OTHER_POLES
        if op.type == "pow" and self.bounds[op.operand("y")].low >= 1:
            return False
        operand = _pole_operand(op)
        return isinstance(operand, Variable) and self.bounds[operand].smallest < _NEAR_POLE

    def _is_reciprocal(self, op: Operation) -> bool:
        is_division = op.type == "real_div" and isinstance(op.operand("x"), Constant)
        return is_division or op.type in ("rsqrt", "inverse", "pow")

    def _cancels(self, op: Operation) -> bool:
        """Whether its result is near zero where a layer's is, and so has few right digits there."""

        def keeps_zeros(op: Operation) -> bool:
            if op in self._layers or op.type in ("exp", "exp2", "sigmoid", "softmax", "shape"):
                return False
            if op.type.startswith("reduce_") and self.bounds[op.outputs[0]].low >= 0:
                return terms(op) < _MANY_TERMS
            return _is_float(op.outputs[0]) and self.bounds[op.outputs[0]].smallest < _NEAR_POLE

        sources = self.flow.ancestors([op], keeps_zeros) if keeps_zeros(op) else {op}
        # A logarithm is zero at one, where its operand's rounding is all that is left.
        logarithms = self.flow.ancestors(each for each in sources if each.type == "log")
        return not self._layers.isdisjoint(sources | logarithms)

    def _is_safe_on_inputs(self, op: Operation) -> bool:
        """Whether it only moves data, builds a mask, or scales values of a known range."""
        if op.type not in ("shape", "quantize") and not all(map(_is_float, op.outputs)):
            # Rounding first could flip a comparison, or tie a ranking.
            return all(self._is_modest(x) and self.bounds[x].is_whole for x in _floats(op))
        if op.type in _LOSSLESS or op in self._masking:
            return True
        return op.type in _AFFINE and all(map(self._is_modest, (*_floats(op), *op.outputs)))

    def _is_modest(self, operand: Operand) -> bool:
        return _NEAR_POLE <= self.bounds[operand].largest <= _LARGEST_WHOLE

    def _squashes(self, op: Operation) -> bool:
        """Whether its result is of an ordinary size, however large its operands are."""
        if op.type in (*_SQUASHING, "log", "write_state") or not any(map(_is_float, op.outputs)):
            return True
        is_quotient = op.type == "real_div" and isinstance(op.operand("y"), Variable)
        is_lookup = op in self._layers and op.type in MOVES
        return is_quotient or is_lookup or self._is_modest(op.outputs[0])

    def _feeding(self, ops: Iterable[Operation]) -> set[Operation]:
        """These ops, and the float arithmetic between them and the layers or norms before them."""

        def is_arithmetic(op: Operation) -> bool:
            return op not in self._rounded and any(map(_is_float, op.outputs))

        return self.flow.ancestors(ops, is_arithmetic) - self._layers

    def _until_squashed(self, ops: Iterable[Operation]) -> set[Operation]:
        """These ops, and those that take their extreme values on towards the next layer."""

        def carries(op: Operation) -> bool:
            return op not in self._layers and not self._squashes(op)

        sources = list(ops)
        reached = self.flow.descendants(filter(carries, sources), carries)
        return (reached | set(sources)) - self._layers

    def _next_to(self, ops: Iterable[Operation]) -> set[Operation]:
        """These ops and the first to compute with their results, as x does with rsqrt(sum(x x))."""
        return self.flow.descendants(ops, lambda op: op.type in MOVES) - self._layers

    def _cone_if_cheap(self, ops: Iterable[Operation]) -> set[Operation]:
        """All that these ops depend on, layers included, unless that is a large model."""
        cone = self.flow.ancestors(ops)
        # A lookup reads only a few rows of its table, and a small model may have a long one.
        sizes = [weight.size for op in cone if op.type not in MOVES for weight in weights_of(op)]
        tables = sum(weight.size for op in cone if op.type in MOVES for weight in weights_of(op))
        most = _WEIGHTS_OF_FEW_LAYERS if len(sizes) <= _FEW_LAYERS else _FEW_WEIGHTS
        return cone if sum(sizes) <= most and tables <= _WEIGHTS_OF_FEW_LAYERS // 4 else set()


def _is_float(operand: Operand) -> bool:
    return isinstance(operand.type, TensorType) and operand.type.dtype is DType.FP32


def _is_integer(operand: Operand) -> bool:
    return isinstance(operand.type, TensorType) and operand.type.dtype.is_integer


def _casts_integer(op: Operation) -> bool:
    return op.type == "cast" and _is_integer(op.operand("x")) and _is_float(op.outputs[0])


def _floats(op: Operation) -> Iterator[Variable]:
    return (x for x in op.operands() if isinstance(x, Variable) and _is_float(x))


def _pole_operand(op: Operation) -> Operand:
    return op.operand("y" if op.type in ("real_div", "floor_div", "mod") else "x")


def _fits_half(constant: Constant) -> bool:
    values = constant.array()
    with np.errstate(over="ignore"):
        return bool((values.astype(np.float16) == values).all())


def _changes_in_kind(constant: Constant, op: Operation, is_masking: bool) -> bool:
    """Whether rounding would make it infinite, zero or one, or lose what it differs from one by."""
    values = constant.array()
    finite = values[np.isfinite(values)]
    low, high = float(finite.min(initial=0)), float(finite.max(initial=0))
    # A bound of `clip` beyond fp16 acts like infinity.
    if op.type != "clip" and (high > LARGEST_HALF or (low < -LARGEST_HALF and not is_masking)):
        return True
    largest = max(-low, high)
    if op.type in ("log", "rsqrt", "inverse", "batch_norm"):
        return False
    if 0 < largest < SMALLEST_HALF:
        return True
    is_near_one = constant.size == 1 and abs(largest - 1) < 1 / 64
    return is_near_one and op.type not in ("mul", "real_div") and not _fits_half(constant)
