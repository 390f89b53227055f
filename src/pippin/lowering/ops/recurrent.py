"""LSTM, GRU and plain recurrent layers, of any length."""

import functools
from typing import Any, NamedTuple

import torch
from torch import ops

from pippin.capture.trace.recurrent import RECURRENT
from pippin.lowering import indices, shapes
from pippin.lowering.builder import Builder
from pippin.lowering.ops.control_flow import loop
from pippin.lowering.ops.products import linear
from pippin.lowering.registry import lowers
from pippin.lowering.unsupported import Unsupported
from pippin.lowering.value import Value, is_static, plain
from pippin.package.types import DType

aten = ops.aten

# Up to this many steps are written out, which lets them run in fp16 on any compute unit.
_LONGEST_UNROLLED = 4


class Weights(NamedTuple):
    """The weights of one direction of one layer."""

    input: Value
    hidden: Value
    input_bias: Value | None = None
    hidden_bias: Value | None = None
    projection: Value | None = None

    @property
    def bias(self) -> Value | None:
        if self.input_bias is None or self.hidden_bias is None:
            return None
        return self.input_bias + self.hidden_bias


@lowers(RECURRENT)
def recurrent(
    b: Builder,
    kind: str,
    x: Value,
    state: list[Value],
    parameters: list[Value],
    has_biases: bool,
    layers: int,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    directions = 2 if bidirectional else 1
    each = len(parameters) // (layers * directions)
    x = shapes.transpose(x, 0, 1) if batch_first else x
    finals = []
    for layer in range(layers):
        sequences = []
        for direction in range(directions):
            slot = layer * directions + direction
            own = parameters[slot * each : (slot + 1) * each]
            names = [name for name in Weights._fields if has_biases or "bias" not in name]
            weights = Weights(**dict(zip(names, own, strict=False)))
            start = [shapes.pick(part, 0, slot) for part in state]
            run = _by_op if _has_op(kind, weights) else _by_steps
            sequence, *final = run(b, kind, x, start, weights, bool(direction))
            sequences.append(sequence)
            finals.append(final)
        x = shapes.concat(sequences, 2)
    stacked = [shapes.stack(parts, 0) for parts in zip(*finals, strict=True)]
    return [shapes.transpose(x, 0, 1) if batch_first else x, *stacked]


def _as_exported(kind: str, b: Builder, x: Value, state: Any, *options: Any) -> list[Value]:
    """The call as a program exported by the user has it."""
    parameters, has_biases, layers, dropout, train, *layout = options
    if train and dropout:
        raise Unsupported("its dropout is random", "Call eval() on the model.")
    parts = [state] if isinstance(state, Value) else state
    return recurrent(b, kind, x, parts, parameters, has_biases, layers, *layout)


for _kind in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    lowers(getattr(aten, _kind).input)(functools.partial(_as_exported, _kind))


def _has_op(kind: str, weights: Weights) -> bool:
    """Whether a Core ML op computes this layer. Its `gru` resets the state before the product."""
    is_constant = all(weight is None or weight.is_constant for weight in weights)
    return kind != "gru" and weights.projection is None and is_constant


def _by_op(
    b: Builder, kind: str, x: Value, start: list[Value], weights: Weights, reverse: bool
) -> list[Value]:
    parameters: dict[str, Any] = {
        "weight_ih": weights.input,
        "weight_hh": weights.hidden,
        "bias": weights.bias,
    }
    if kind == "lstm":
        parameters = {
            name: b.shared(("gates", weight), functools.partial(_output_gate_third, weight))
            for name, weight in parameters.items()
            if weight is not None
        }
    options: dict[str, Any] = {"initial_c": start[1]} if kind == "lstm" else {}
    op_type, _, activation = kind.partition("_")
    # The ops' own "reverse" does not say in which order its results come.
    sequence, *final = b.emit_several(
        op_type,
        x=b.emit("reverse", x=x, axes=[0]) if reverse else x,
        initial_h=start[0],
        output_sequence=True,
        activation=activation or "tanh",
        **parameters,
        **options,
    )
    return [b.emit("reverse", x=sequence, axes=[0]) if reverse else sequence, *final]


def _output_gate_third(weight: Value) -> Value:
    def reorder(data: torch.Tensor) -> torch.Tensor:
        return data.unflatten(0, (4, -1))[[0, 1, 3, 2]].flatten(0, 1)

    return weight.builder.fold(reorder, weight, shape=weight.shape)


def _by_steps(
    b: Builder, kind: str, x: Value, start: list[Value], weights: Weights, reverse: bool
) -> list[Value]:
    length = x.shape[0]
    driven = linear(b, x, weights.input, weights.input_bias)
    if is_static(length) and length <= _LONGEST_UNROLLED:
        state, outputs = start, {}
        for time in sorted(range(length), reverse=reverse):
            state = _step(kind, shapes.pick(driven, 0, time), state, weights)
            outputs[time] = state[0]
        return [shapes.stack([outputs[time] for time in range(length)], 0), *state]

    def step(now: list[Value]) -> list[Value]:
        turn, outputs, *state = now
        time = b.value(plain(length - 1)) - turn if reverse else turn
        state = _step(kind, indices.take(driven, 0, time), state, weights)
        return [turn + 1, indices.put(outputs, 0, time, state[0]), *state]

    blank = b.full((length, *start[0].shape), 0, DType.FP32)
    return loop(b, [b.value(0), blank, *start], lambda now: now[0] < length, step)[1:]


def _step(kind: str, driven: Value, state: list[Value], weights: Weights) -> list[Value]:
    b, hidden = driven.builder, state[0]
    fed_back = linear(b, hidden, weights.hidden, weights.hidden_bias)
    if kind == "gru":
        gates, candidate = _gates(driven, 2, 1)
        gates_back, candidate_back = _gates(fed_back, 2, 1)
        reset, keep = _gates(b.unary("sigmoid", gates + gates_back), 1, 1)
        new = b.unary("tanh", candidate + reset * candidate_back)
        return [new + keep * (hidden - new)]
    if kind != "lstm":
        return [b.emit(kind.removeprefix("rnn_"), x=driven + fed_back)]
    admit, keep, candidate, show = _gates(driven + fed_back, 1, 1, 1, 1)
    cell = b.unary("sigmoid", keep) * state[1]
    cell += b.unary("sigmoid", admit) * b.unary("tanh", candidate)
    hidden = b.unary("sigmoid", show) * b.unary("tanh", cell)
    return [hidden if weights.projection is None else linear(b, hidden, weights.projection), cell]


def _gates(x: Value, *shares: int) -> list[Value]:
    width = x.shape[-1] // sum(shares)
    sizes = [share * width for share in shares]
    return x.builder.emit_several("split", x=x, split_sizes=sizes, axis=-1)
