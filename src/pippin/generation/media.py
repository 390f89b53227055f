"""Tokens that stand for part of an image or a sound, and the inputs that they give a decoder."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pippin.generation.drivers import Driver
from pippin.runtime import Observer


@dataclass(eq=False)
class TowerCall:
    """One call of a function that gives embeddings. It is made when they are first needed."""

    function: str
    inputs: Mapping[str, Any]
    _made: dict[Any, Mapping[str, Any]] = field(default_factory=dict)

    def outputs(self, driver: Driver, observer: Observer | None) -> Mapping[str, Any]:
        if (key := (driver, observer)) not in self._made:
            self._made = {key: driver.call(self.function, self.inputs, observer)}
        return self._made[key]


class MediaToken(int):
    """A token id that means more than its number. It equals only one with the same `key`."""

    key: Hashable = None
    row: tuple[TowerCall, int] | None = None
    """Where its embedding comes from, if not from its id."""
    offsets: Sequence[int] | int = 0
    """On each rotary axis, how far it is from the position that text would have in its place."""
    advance: int = 1
    """How far it moves that position."""
    ahead: int = 0
    """How many of the following tokens it sees. They must be fed in one call."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MediaToken) and (int(self), self.key) == (int(other), other.key)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


def ahead_of(token: int) -> int:
    return token.ahead if isinstance(token, MediaToken) else 0


def rotary_positions(tokens: Sequence[int], start: int, axes: int) -> tuple[np.ndarray, list[int]]:
    """Of shape (tokens, axes), and the position of text after each token."""
    positions, after = np.zeros((len(tokens), axes), np.int32), []
    for at, token in enumerate(tokens):
        positions[at] = np.add(start, getattr(token, "offsets", 0))
        after.append(start := start + getattr(token, "advance", 1))
    return positions, after


class MediaInputs:
    """Makes, for one text, the inputs of a decoder that has an entry for each token."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._starts = [0]
        """The rotary position of text, after each number of tokens."""

    def of(
        self, tokens: Sequence[int], length: int, position: int, observer: Observer | None
    ) -> dict[str, np.ndarray]:
        """For a call that takes `length` tokens, padding included."""
        values = {}
        rows = [(at, x.row) for at, x in enumerate(tokens) if isinstance(x, MediaToken) and x.row]
        for name, (role, width) in self._driver.per_token.items():
            value: np.ndarray = np.zeros((1, length, width), np.float32)
            if role == "media_embeddings":
                for at, (call, row) in rows:
                    value[0, at] = call.outputs(self._driver, observer)[name][0, row].numpy(
                        force=True
                    )
            elif role == "media_mask":
                value[0, [at for at, _ in rows]] = 1
            elif role == "rotary_positions":
                value = value.astype(np.int32)
                positions, after = rotary_positions(tokens, self._starts[position], width)
                value[0, : len(tokens)], self._starts[position + 1 :] = positions, after
            else:
                value = np.arange(position, position + length, dtype=np.int32)
                value[: len(tokens)] += [ahead_of(token) for token in tokens]
            values[name] = value
        return values
