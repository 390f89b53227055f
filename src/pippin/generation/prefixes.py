"""Keeps the caches of finished calls, so that a prompt's start is computed once."""

import threading
from collections.abc import Sequence
from itertools import takewhile

from pippin.generation.session import Session, TextModel

_MOST_KEPT = 2
# Nearly all prompts share a token or two, which is no reason to overwrite another's cache.
_LEAST_SHARED = 8


def shared_length(texts: Sequence[Sequence[int]]) -> int:
    """How many tokens all the texts begin with."""
    columns = map(set, zip(*texts, strict=False))
    return sum(1 for _ in takewhile(lambda tokens: len(tokens) == 1, columns))


class PrefixCache:
    def __init__(self) -> None:
        self._idle: list[Session] = []
        self._lock = threading.Lock()

    def take(self, model: TextModel, prompt: Sequence[int]) -> Session:
        """The session that holds most of the prompt, or a new one. No other call gets it."""
        with self._lock:
            shared = {x: shared_length([x.tokens, prompt]) for x in self._idle}
            best = max(shared, key=shared.__getitem__, default=None)
            if best and shared[best] >= _LEAST_SHARED:
                self._idle.remove(best)
                best.model = model
                return best
        return model.session()

    def keep(self, session: Session) -> None:
        del session.model  # A cycle would keep a dropped model's weights.
        with self._lock:
            self._idle = [*self._idle, session][-_MOST_KEPT:]
