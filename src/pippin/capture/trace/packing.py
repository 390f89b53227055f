"""Packed sequences, traced as a padded batch and a mask of its steps.

The packed data is still computed, for code that reads it. Where none does, lowering sees that
selecting by a mask and writing back by the same mask changes nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pippin.capture.trace.recorder import Untraceable
from pippin.capture.trace.recurrent import KINDS, RECURRENT
from pippin.capture.trace_input import PACK_INSIDE


class _Packing(NamedTuple):
    batch_sizes: Tensor
    lengths: Tensor
    mask: Tensor
    """(steps, batch): whether a sequence has that step."""
    is_full: bool
    """Whether each is known to have all."""

    def packed(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).clone() if self.is_full else padded[self.mask]

    def padded(self, data: Tensor, filler: float = 0) -> Tensor:
        if self.is_full:
            return data.unflatten(0, self.mask.shape).clone()
        blank = data.new_full((*self.mask.shape, *data.shape[1:]), filler)
        return blank.index_put((self.mask,), data)

    def flipped(self, padded: Tensor) -> Tensor:
        """Each sequence from its own end to its start."""
        steps = torch.arange(padded.shape[0])[:, None]
        places = torch.where(self.mask, self.lengths - 1 - steps, steps)
        return padded.gather(0, places[..., None].expand_as(padded))


class PackedSequences(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._packings: dict[int, _Packing] = {}
        """By the id of their batch sizes."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch._pack_padded_sequence:
            return self._pack(*args)
        if func is torch._pad_packed_sequence:
            return self._pad(*args)
        if func in KINDS and len(args) == 9 and not isinstance(args[3], bool):
            return _recurrent(KINDS[func], self._packing(args[1]), args[0], *args[2:])
        is_item = func is Tensor.__getitem__ and type(args[1]) is int
        if is_item and args[1] == 0 and id(args[0]) in self._packings:
            return self._packings[id(args[0])].mask.shape[1]
        return func(*args, **(kwargs or {}))

    def _packing(self, batch_sizes: Tensor) -> _Packing:
        if id(batch_sizes) not in self._packings:
            raise Untraceable("PackedSequence", "it was not packed in this call", PACK_INSIDE)
        return self._packings[id(batch_sizes)]

    def _pack(self, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        x = x.transpose(0, 1) if batch_first else x
        steps, shortest, longest = x.shape[0], lengths.min().item(), lengths.max().item()
        torch._check(shortest > 0)
        torch._check(longest <= steps)
        mask = torch.arange(steps)[:, None] < lengths
        is_full = type(shortest) is int and type(steps) is int and shortest == steps
        batch_sizes = (torch.arange(longest)[:, None] < lengths).sum(1)
        self._packings[id(batch_sizes)] = packing = _Packing(batch_sizes, lengths, mask, is_full)
        return packing.packed(x), batch_sizes

    def _pad(
        self, data: Tensor, batch_sizes: Tensor, batch_first: bool, filler: float, steps: int
    ) -> tuple[Tensor, Tensor]:
        packing = self._packing(batch_sizes)
        x = packing.padded(data, filler)
        if missing := (type(steps) is int and steps > x.shape[0] and steps - x.shape[0]):
            x = torch.cat([x, x.new_full((missing, *x.shape[1:]), filler)])
        x = x.narrow(0, 0, steps)
        return x.transpose(0, 1) if batch_first else x, packing.lengths


def _recurrent(
    kind: str, packing: _Packing, data: Tensor, state: Any, weights: Sequence[Tensor], *options: Any
) -> tuple[Tensor, ...]:
    """Runs each direction forwards over the padded batch, where padding then comes last."""
    has_biases, layers, dropout, train, bidirectional = options
    if train and dropout:
        raise Untraceable(f"torch.{kind}", "its dropout is random", "Call eval() on the model.")
    x, state = packing.padded(data), [state] if isinstance(state, Tensor) else list(state)
    if packing.is_full:
        x, *final = RECURRENT(kind, x, state, weights, has_biases, layers, bidirectional, False)
        return packing.packed(x), *final
    directions, finals = 1 + bidirectional, []
    each = len(weights) // (layers * directions)
    last = (packing.lengths - 1)[None, :, None]
    for layer in range(layers):
        sequences = []
        for slot in range(layer * directions, (layer + 1) * directions):
            turned = packing.flipped if slot % directions else lambda same: same
            own, start = weights[slot * each : (slot + 1) * each], [s[slot][None] for s in state]
            fed = turned(x)
            hidden = RECURRENT(kind, fed, start, own, has_biases, 1, False, False)[0]
            finals.append([hidden.gather(0, last.expand_as(start[0]))])
            if kind == "lstm":
                finals[-1].append(_last_cell(packing.mask, fed, hidden, start, own, has_biases))
            sequences.append(turned(hidden))
        x = torch.cat(sequences, 2)
    return packing.packed(x), *map(torch.cat, zip(*finals, strict=True))


def _last_cell(
    mask: Tensor, x: Tensor, hidden: Tensor, start: list[Tensor], weights: Any, has_biases: bool
) -> Tensor:
    """An LSTM's cell after each sequence: what each step admits, less what later ones forget."""
    biases = weights[2:4] if has_biases else (None, None)
    before = torch.cat([start[0], hidden])[:-1]
    gates = functional.linear(x, weights[0], biases[0])
    admit, keep, candidate, _ = (gates + functional.linear(before, weights[1], biases[1])).chunk(
        4, 2
    )
    added = torch.cat([start[1], admit.sigmoid() * candidate.tanh() * mask[..., None]])
    kept = torch.cat([functional.logsigmoid(keep) * mask[..., None], torch.zeros_like(start[1])])
    return (added * kept.flip(0).cumsum(0).flip(0).exp()).sum(0, keepdim=True)
