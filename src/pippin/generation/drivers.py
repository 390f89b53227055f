"""The calling contract of each layout: how tokens at a position become logits."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from pippin.package.language_model import (
    CAUSAL_MASK,
    DECODE,
    INPUT_IDS,
    MASKED,
    POSITION,
    PREFILL,
)
from pippin.runtime import LoadedModel, Observer, State

# Bounds the memory that a long prompt's logits and attention scores take.
_CHUNK = 512


States = list[State | None]


class Call(NamedTuple):
    parts: Sequence[LoadedModel]
    inputs: dict[str, Any]
    tokens: int


class Driver(ABC):
    """The cache is indexed by position, so feeding an earlier position again rewinds it."""

    def __init__(self, parts: Sequence[LoadedModel], context: int) -> None:
        self.parts = parts
        self._context = context

    def make_state(self) -> States:
        return [part.make_state() if part.interface.states else None for part in self.parts]

    def feed(
        self, tokens: Sequence[int], position: int, state: States, observer: Observer | None = None
    ) -> Iterator[np.ndarray]:
        """Logits of shape (n, vocabulary) for each run of n tokens, in order."""
        while tokens:
            parts, inputs, count = self._next_call(tokens, position)
            logits = _run(parts, inputs, state, observer)[:count]
            tokens, position = tokens[count:], position + count
            yield logits

    @abstractmethod
    def _next_call(self, tokens: Sequence[int], position: int) -> Call:
        """The call that takes as many of the first tokens as one call can."""


class GpuDriver(Driver):
    def _next_call(self, tokens: Sequence[int], position: int) -> Call:
        ids = np.array([tokens[:_CHUNK]], np.int32)
        inputs = {INPUT_IDS: ids, CAUSAL_MASK: self._mask(position, ids.size)}
        return Call(self.parts, inputs, ids.size)

    def _mask(self, position: int, count: int) -> np.ndarray:
        return _causal_mask(position, count, position + count)


class SwiftDriver(GpuDriver):
    def _mask(self, position: int, count: int) -> np.ndarray:
        """As swift-transformers sends it: all zeros, and one longer than the text."""
        return np.zeros((1, 1, 1, position + count + 1), np.float16)


class AneDriver(Driver):
    @cached_property
    def _prefill(self) -> list[LoadedModel]:
        return [part.entry(PREFILL) for part in self.parts]

    @cached_property
    def _decode(self) -> list[LoadedModel]:
        return [part.entry(DECODE) for part in self.parts]

    def _next_call(self, tokens: Sequence[int], position: int) -> Call:
        parts, block = self._prefill, self._prefill[0].interface.inputs[0].shape[-1]
        if len(tokens) == 1 or position + block > self._context:
            parts, block = self._decode, 1
        tokens = tokens[:block]
        # Padding goes into slots that later tokens overwrite before anything attends to them.
        inputs = {
            INPUT_IDS: np.array([[*tokens, *[tokens[-1]] * (block - len(tokens))]], np.int32),
            POSITION: np.array([position], np.int32),
            CAUSAL_MASK: _causal_mask(position, block, self._context),
        }
        return Call(parts, inputs, len(tokens))


DRIVERS: dict[str, type[Driver]] = {"gpu": GpuDriver, "swift": SwiftDriver, "ane": AneDriver}


def _run(
    parts: Sequence[LoadedModel], values: dict[str, Any], state: States, observer: Observer | None
) -> np.ndarray:
    """Each part takes what it needs from the inputs and from the outputs of earlier parts."""
    for part, part_state in zip(parts, state, strict=True):
        wanted = {feature.name for feature in part.interface.inputs}
        inputs = {name: value for name, value in values.items() if name in wanted}
        values |= part.run(inputs, part_state, observer)
    pieces = [values[feature.name][0] for feature in parts[-1].interface.outputs]
    return (torch.cat(pieces, dim=-1) if len(pieces) > 1 else pieces[0]).numpy(force=True)


def _causal_mask(position: int, count: int, width: int) -> np.ndarray:
    hidden = np.arange(width) > np.arange(position, position + count)[:, None]
    return np.where(hidden, np.float16(MASKED), np.float16(0))[None, None]
