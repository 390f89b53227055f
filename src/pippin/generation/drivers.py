"""The calling contract of each layout: how tokens at a position become logits."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, Protocol

import numpy as np

from pippin.errors import PippinError
from pippin.package.interface import Interface
from pippin.package.language_model import (
    CAUSAL_MASK,
    DECODE,
    INPUT_IDS,
    MASKED,
    POSITION,
    PREFILL,
)
from pippin.package.program import Model

# Bounds the memory that a long prompt's logits and attention scores take.
_CHUNK = 512


class Loaded(Protocol):
    def make_state(self) -> Any: ...

    def predict(self, inputs: dict[str, Any], /, state: Any = None) -> dict[str, Any]: ...


class Driver(ABC):
    """The cache is indexed by position, so feeding an earlier position again rewinds it."""

    def __init__(
        self, parts: Sequence[Model], load: Callable[[int, str], Loaded], context: int
    ) -> None:
        self._parts = parts
        self._function = cache(load)
        self._context = context

    @abstractmethod
    def make_state(self) -> Any: ...

    def feed(self, tokens: Sequence[int], position: int, state: Any) -> Iterator[np.ndarray]:
        """Logits of shape (n, vocabulary) for each run of n tokens, in order."""
        while tokens:
            logits = self._step(tokens, position, state)
            tokens, position = tokens[len(logits) :], position + len(logits)
            yield logits

    @abstractmethod
    def _step(self, tokens: Sequence[int], position: int, state: Any) -> np.ndarray:
        """Runs as many of the first tokens as one call takes."""

    def _interface(self, part: int, function: str) -> Interface:
        if function not in self._parts[part].functions:
            raise PippinError(f"This package has lost its function {function!r}. Convert again.")
        return self._parts[part].functions[function].interface


class GpuDriver(Driver):
    def make_state(self) -> Any:
        return self._function(0, "main").make_state()

    def _step(self, tokens: Sequence[int], position: int, state: Any) -> np.ndarray:
        ids = np.array([tokens[:_CHUNK]], np.int32)
        inputs = {INPUT_IDS: ids, CAUSAL_MASK: self._mask(position, ids.size)}
        (logits,) = self._function(0, "main").predict(inputs, state=state).values()
        return logits[0]

    def _mask(self, position: int, count: int) -> np.ndarray:
        return _causal_mask(position, count, position + count)


class SwiftDriver(GpuDriver):
    def _mask(self, position: int, count: int) -> np.ndarray:
        """As swift-transformers sends it: all zeros, and one longer than the text."""
        return np.zeros((1, 1, 1, position + count + 1), np.float16)


class AneDriver(Driver):
    def make_state(self) -> list[Any]:
        return [
            self._function(part, DECODE).make_state()
            if self._interface(part, DECODE).states
            else None
            for part in range(len(self._parts))
        ]

    def _step(self, tokens: Sequence[int], position: int, state: list[Any]) -> np.ndarray:
        function, block = PREFILL, self._interface(0, PREFILL).inputs[0].shape[-1]
        if len(tokens) == 1 or position + block > self._context:
            function, block = DECODE, 1
        tokens = tokens[:block]
        # Padding goes into slots that later tokens overwrite before anything attends to them.
        values = {
            INPUT_IDS: np.array([[*tokens, *[tokens[-1]] * (block - len(tokens))]], np.int32),
            POSITION: np.array([position], np.int32),
            CAUSAL_MASK: _causal_mask(position, block, self._context),
        }
        for part, part_state in enumerate(state):
            interface = self._interface(part, function)
            inputs = {feature.name: values.get(feature.name) for feature in interface.inputs}
            values |= self._function(part, function).predict(inputs, state=part_state)
        pieces = [values[feature.name][0, : len(tokens)] for feature in interface.outputs]
        return np.concatenate(pieces, axis=-1)


DRIVERS: dict[str, type[Driver]] = {"gpu": GpuDriver, "swift": SwiftDriver, "ane": AneDriver}


def _causal_mask(position: int, count: int, width: int) -> np.ndarray:
    hidden = np.arange(width) > np.arange(position, position + count)[:, None]
    return np.where(hidden, np.float16(MASKED), np.float16(0))[None, None]
