"""What each kind of source provides for `convert` to save."""

from abc import ABC, abstractmethod
from typing import Any, Protocol

from pippin.compression.calls import Call
from pippin.package.program import Model
from pippin.partition import Split


class Verification(Protocol):
    """A dataclass of measurements, whose `str` says in one line how well the package matches."""

    def __str__(self) -> str: ...


class Job(ABC):
    @abstractmethod
    def models(self) -> list[Model]:
        """The package, or the parts of a split one."""

    @abstractmethod
    def verify(self, models: list[Model]) -> Verification:
        """Runs these models beside the source, and raises `Mismatch` if they differ."""

    def needs_verifying(self) -> bool:
        """Whether only a run can show that the package is right, so that it cannot be skipped."""
        return False

    def mend(self) -> bool:
        """After a mismatch: whether `models` now gives something worth another try."""
        return False

    def examples(self) -> list[Call]:
        """A call of each entry point, for compression to make its inputs like."""
        return []

    def quantized_weights(self) -> dict[str, Any]:
        """Those that torchao has quantized, by path."""
        return {}

    def split(self) -> Split | None:
        """How the model is shared with the CPU, if it is."""
        return None

    def kept_in_float32(self) -> list[str]:
        return []
