"""A package with adapters is calibrated and measured with each of them, and with none."""

import re
from collections.abc import Callable, Sequence
from copy import copy

from pippin.compression.loss import Loss, Outputs
from pippin.compression.recording import Recorder
from pippin.compression.tasks import TaskScore
from pippin.compression.weights import Weight
from pippin.compression.workload import Workload
from pippin.package.adapters import adapter_names, with_adapter
from pippin.package.program import Model
from pippin.progress import Steps
from pippin.runtime import Observer

_FACTOR = re.compile(r"(^|[._])(lora|ia3)_")


def adapter_kind(weight: Weight) -> str | None:
    """An adapter's factors are small, and hold all that it has learned."""
    return "adapter" if _FACTOR.search(weight.name) else None


class AdapterWorkload(Workload):
    def __init__(
        self, models: Sequence[Model], workload_for: Callable[[Sequence[Model]], Workload]
    ) -> None:
        super().__init__(models)
        # The base goes last, so that brief outputs are the start of the whole.
        names = [*adapter_names(models[0]), None]
        self._each = {name: workload_for(_views(models, name)) for name in names}
        self._counts: dict[str | None, int] = {}
        self.calibrated_on = self._each[None].calibrated_on
        self.measured_on = f"{self._each[None].measured_on}, for the worst of base and adapters"

    def calibrate(self, recorder: Recorder, rows: int, steps: Steps) -> None:
        for name, workload in self._each.items():
            (own := copy(recorder)).models = _views(recorder.models, name)
            workload.calibrate(own, -(-rows // len(self._each)), steps)

    def outputs(
        self, models: Sequence[Model], brief: bool = False, observer: Observer | None = None
    ) -> Outputs:
        found: Outputs = []
        for name, workload in self._each.items():
            is_base = name is None
            own = workload.outputs(
                _views(models, name), brief or not is_base, observer if is_base else None
            )
            self._counts[name] = len(own)
            found = [*found, *own]
        return found

    def loss(self, found: Outputs) -> Loss:
        losses = []
        for name, workload in self._each.items():
            count = len(found) if name is None else self._counts[name]
            losses.append(workload.loss(found[:count]))
            found = found[count:]
        return max(losses, key=lambda loss: (loss.collapsed, loss.harm))

    def task_score(self, models: Sequence[Model], found: Outputs) -> TaskScore | None:
        return self._each[None].task_score(_views(models, None), found[-self._counts[None] :])


def _views(models: Sequence[Model], name: str | None) -> list[Model]:
    return [with_adapter(model, name) for model in models]
