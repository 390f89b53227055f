"""What a model is run on: some inputs to calibrate it, and others to measure it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import TypeVar

from pippin.compression.loss import Loss, Outputs
from pippin.compression.recording import Recorder
from pippin.compression.tasks import TaskScore
from pippin.package.program import Model
from pippin.progress import Steps
from pippin.runtime import Observer

MOST_ROWS = 16384
"""How many rows of each activation calibration keeps, however much data it is given."""


_HELD_OUT_SHARE = 5

T = TypeVar("T")


def hold_out(given: list[T], fewest: int, most: int) -> tuple[list[T], list[T]]:
    """Those to calibrate on, and the last fifth to measure on, unless that is under `fewest`."""
    count = min(len(given) // _HELD_OUT_SHARE or len(given) > 1, most)
    cut = len(given) - (count if count >= fewest else 0)
    return given[:cut], given[cut:]


class Workload(ABC):
    calibrated_on: str
    """Empty if there is nothing to calibrate on."""
    measured_on: str
    headroom: float | None = 1.0
    """How far past the calibrated range real activations may go; None if there is no telling."""

    def __init__(self, models: Sequence[Model]) -> None:
        self.models = models

    @abstractmethod
    def calibrate(self, recorder: Recorder, rows: int, steps: Steps) -> None:
        """Run the recorder's models: on all that the user gave, or else for about `rows` rows."""

    @abstractmethod
    def outputs(
        self, models: Sequence[Model], brief: bool = False, observer: Observer | None = None
    ) -> Outputs:
        """For the inputs that are held out of calibration; if `brief`, only the first few."""

    @abstractmethod
    def loss(self, found: Outputs) -> Loss:
        """How far some `outputs` are from the float model's."""

    def task_score(self, models: Sequence[Model], found: Outputs) -> TaskScore | None:
        """The loss in the task's own terms, from compressed models and all of their `outputs`."""
        return None

    @cached_property
    def expected(self) -> Outputs:
        return self.outputs(self.models)
