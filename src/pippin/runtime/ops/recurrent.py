"""Recurrent layers. Inputs are (steps, batch, features)."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from pippin.runtime.ops.registry import Results, Wide, choose, op

Step = Callable[..., tuple[Tensor, ...]]

_ACTIVATIONS = {
    "linear": lambda x: x,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "scaled_tanh": torch.tanh,
    **dict.fromkeys(("hard_sigmoid", "sigmoid_hard"), lambda x: (0.2 * x + 0.5).clamp(0, 1)),
}


def _activation(name: str) -> Callable[[Tensor], Tensor]:
    return choose("an activation", name.lower(), _ACTIVATIONS)


def _unroll(
    step: Step, inputs: Tensor, carried: tuple[Tensor, ...], direction: str, output_sequence: bool
) -> tuple[Tensor, ...]:
    """The hidden states in the order that they were computed, then all that the last step left."""
    backwards = choose("direction", direction, {"forward": False, "reverse": True})
    hidden = []
    for projected in inputs.flip(0) if backwards else inputs:
        carried = step(projected, *carried)
        hidden.append(carried[0])
    return torch.stack(hidden if output_sequence else hidden[-1:]), *carried


@op()
def rnn(
    x: Wide,
    initial_h: Wide,
    weight_ih: Wide,
    weight_hh: Wide,
    bias: Wide | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    activation: str = "tanh",
) -> Results:
    squash = _activation(activation)

    def step(projected: Tensor, h: Tensor) -> tuple[Tensor]:
        return (squash(projected + F.linear(h, weight_hh)),)

    return _unroll(step, F.linear(x, weight_ih, bias), (initial_h,), direction, output_sequence)


@op()
def gru(
    x: Wide,
    initial_h: Wide,
    weight_ih: Wide,
    weight_hh: Wide,
    bias: Wide | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    recurrent_activation: str = "sigmoid",
    activation: str = "tanh",
    reset_after: bool = False,
    input_bias: Wide | None = None,
) -> Results:
    gate, squash = _activation(recurrent_activation), _activation(activation)
    weights = weight_hh.chunk(3)
    biases = (None,) * 3 if bias is None else bias.chunk(3)

    def step(projected: Tensor, h: Tensor) -> tuple[Tensor]:
        to_reset, to_new, to_update = projected.chunk(3, -1)
        reset = gate(to_reset + F.linear(h, weights[0], biases[0]))
        update = gate(to_update + F.linear(h, weights[2], biases[2]))
        if reset_after:
            recalled = reset * F.linear(h, weights[1], biases[1])
        else:
            recalled = F.linear(reset * h, weights[1], biases[1])
        return ((1 - update) * squash(to_new + recalled) + update * h,)

    inputs = F.linear(x, weight_ih, input_bias)
    return _unroll(step, inputs, (initial_h,), direction, output_sequence)


@op()
def lstm(
    x: Wide,
    initial_h: Wide,
    initial_c: Wide,
    weight_ih: Wide,
    weight_hh: Wide,
    bias: Wide | None = None,
    peephole: Wide | None = None,
    weight_ih_back: Wide | None = None,
    weight_hh_back: Wide | None = None,
    bias_back: Wide | None = None,
    peephole_back: Wide | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    recurrent_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    activation: str = "tanh",
    clip: float | None = None,
) -> Results:
    gate, propose, squash = map(_activation, (recurrent_activation, cell_activation, activation))

    def stepper(weight: Tensor, peepholes: Tensor | None) -> Step:
        def opened(total: Tensor, c: Tensor, which: int) -> Tensor:
            return gate(total if peepholes is None else total + c * peepholes.chunk(3)[which])

        def step(projected: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
            admit, keep, emit, new = (projected + F.linear(h, weight)).chunk(4, -1)
            c = opened(keep, c, 1) * c + opened(admit, c, 0) * propose(new)
            c = c if clip is None else c.clamp(-clip, clip)
            return opened(emit, c, 2) * squash(c), c

        return step

    step, inputs = stepper(weight_hh, peephole), F.linear(x, weight_ih, bias)
    if direction != "bidirectional":
        return _unroll(step, inputs, (initial_h, initial_c), direction, output_sequence)
    if weight_ih_back is None or weight_hh_back is None:
        raise ValueError("a bidirectional layer needs weight_ih_back and weight_hh_back")
    start, start_back = zip(initial_h.chunk(2, -1), initial_c.chunk(2, -1), strict=True)
    forward = _unroll(step, inputs, start, "forward", output_sequence)
    step, inputs = stepper(weight_hh_back, peephole_back), F.linear(x, weight_ih_back, bias_back)
    hidden, *last = _unroll(step, inputs, start_back, "reverse", output_sequence)
    return [torch.cat(pair, -1) for pair in zip(forward, (hidden.flip(0), *last), strict=True)]
