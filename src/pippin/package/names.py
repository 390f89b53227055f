"""The names that a program may use."""

import re
from collections import Counter
from collections.abc import Iterable

from pippin.package.types import DType

RESERVED = frozenset(
    ["any", "bf16", "dict", "false", "func", "list", "program", "state", "tensor", "true", "tuple"]
    + [dtype.value for dtype in DType]
)

_ILLEGAL = re.compile(r"[^A-Za-z0-9_]")


def legal(name: str) -> str:
    """The nearest name that Core ML accepts."""
    name = _ILLEGAL.sub("_", name)
    if not name or name[0].isdigit():
        return f"var_{name}"
    return f"{name}_" if name in RESERVED else name


class Names:
    """Hands out legal names, each once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._repeats: Counter[str] = Counter()

    def claim(self, wanted: str) -> str:
        name = stem = legal(wanted)
        while name in self._taken:
            self._repeats[stem] += 1
            name = f"{stem}_{self._repeats[stem]}"
        self._taken.add(name)
        return name
