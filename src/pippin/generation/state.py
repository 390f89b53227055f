"""The state of one text, which goes back to an earlier token only as far as each kind allows."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pippin.generation.drivers import Driver, Encoded, Wanted
from pippin.generation.media import MediaInputs, ahead_of
from pippin.runtime import Observer, State

_SNAPSHOTS = 4


class _Snapshot(NamedTuple):
    length: int
    carried: dict[str, Any]
    held: list[np.ndarray]


class TextState:
    def __init__(self, driver: Driver, reach: int, encoded: Encoded) -> None:
        self._driver, self._reach, self._encoded = driver, reach, encoded
        self._states = [p.make_state() if p.interface.states else None for p in driver.parts]
        self._media = MediaInputs(driver)
        self._held: list[tuple[State, str]] = []
        """The recurrent tensors that are Core ML state."""
        self._zeros: dict[str, Any] = {}
        """The first values of those that are inputs."""
        self._rings: list[tuple[int, int]] = []
        for part, contract, state in zip(driver.parts, driver.contracts, self._states, strict=True):
            shapes = {feature.name: feature.shape for feature in part.interface.inputs}
            for name, info in contract.states.items():
                if info.output:
                    self._zeros[name] = np.zeros(shapes[name], np.int32)
                elif info.kind == "recurrent" and state:
                    self._held.append((state, name))
                elif info.window:
                    self._rings.append((info.window, info.slack or 0))
        self._is_recurrent = bool(self._held or self._zeros)
        self._carried = dict(self._zeros)
        self._length = 0
        self._is_torn = False
        """True while the state changes, and so after a call that failed."""
        self._written = 0
        """The end of the furthest call since the text began, padding included."""
        self._snapshots: deque[_Snapshot] = deque(maxlen=_SNAPSHOTS)
        self._took_several = False

    def append(
        self, tokens: Sequence[int], position: int, observer: Observer | None, last_only: bool
    ) -> tuple[int, np.ndarray | None]:
        """How many of the tokens one call takes, and those of their logits that are asked for."""
        count, length = self._driver.plan(list(map(ahead_of, tokens)), position)
        wanted: Wanted = "all" if not last_only else "last" if count == len(tokens) else "none"
        # The next text most often parts from this one near the end of a prompt.
        if self._is_recurrent and position and (count > 1 or self._took_several):
            self._take_snapshot(position)
        self._is_torn, self._written = True, max(self._written, position + length)
        media = self._media.of(tokens[:count], length, position, observer)
        encoded = self._encoded._replace(values={**self._encoded.values, **media})
        arguments = tokens[:count], length, position, self._states, self._carried, observer
        logits = self._driver.run(*arguments, wanted, self._reach, encoded)
        self._length, self._took_several, self._is_torn = position + count, count > 1, False
        return count, logits

    def rewind(self, length: int) -> int:
        """Keeps at most `length` tokens, and says how many."""
        length = min(length, self._length)
        if length == self._length and not self._is_torn:
            return length
        self._is_torn = True
        while self._snapshots and self._snapshots[-1].length > length:
            self._snapshots.pop()
        if self._is_recurrent:
            length = self._snapshots[-1].length if self._snapshots else 0
        is_overwritten = (
            self._written > window + slack and self._written - length > slack
            for window, slack in self._rings
        )
        if not length or any(is_overwritten):
            # The package itself clears its recurrent state at position 0.
            length, self._written, self._carried = 0, 0, dict(self._zeros)
            self._snapshots.clear()
        elif self._is_recurrent:
            self._carried = dict(self._snapshots[-1].carried)
            for (state, name), value in zip(self._held, self._snapshots[-1].held, strict=True):
                state.write_state(name, value)
        self._length, self._is_torn = length, False
        return length

    def copy_from(self, other: "TextState") -> None:
        self._is_torn, self._length = True, 0
        for mine, theirs in zip(self._states, other._states, strict=True):
            if mine and theirs:
                mine.copy_from(theirs)
        self._carried, self._snapshots = dict(other._carried), other._snapshots.copy()
        self._length, self._written, self._is_torn = other._length, other._written, other._is_torn

    def _take_snapshot(self, length: int) -> None:
        if not self._snapshots or self._snapshots[-1].length != length:
            held = [state.read_state(name) for state, name in self._held]
            self._snapshots.append(_Snapshot(length, dict(self._carried), held))
