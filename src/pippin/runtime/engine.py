"""What a backend does: it runs a named function on inputs that have already been checked."""

from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor

from pippin.package.interface import Feature
from pippin.runtime.graph import Observer
from pippin.runtime.state import State


class Engine(Protocol):
    name: str

    def make_state(self, function: str, declared: Mapping[str, Feature]) -> State: ...

    def run(
        self,
        function: str,
        inputs: Mapping[str, Tensor],
        state: State | None,
        observer: Observer | None,
    ) -> dict[str, Any]: ...
