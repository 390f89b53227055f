"""Apple's runtime, as a verifier runs it."""

import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from pippin.package.program import Model
from pippin.runtime import Observer, State
from pippin.runtime.coreml import Compiled, CoreMLEngine


class TimedEngine(CoreMLEngine):
    """Times each prediction. Verifiers' observers are for the portable runtime alone."""

    def __init__(self, compiled: Compiled, package: Model, compute_units: str) -> None:
        super().__init__(compiled, package, compute_units)
        self.seconds: dict[str, list[float]] = defaultdict(list)

    def run(
        self,
        function: str,
        inputs: Mapping[str, Tensor],
        state: State | None,
        observer: Observer | None,
    ) -> dict[str, Any]:
        return super().run(function, inputs, state, None)

    def _predict(self, function: str, data: dict[str, Any], state: Any) -> dict[str, Any]:
        started = time.perf_counter()
        outputs = super()._predict(function, data, state)
        self.seconds[function].append(time.perf_counter() - started)
        return outputs
