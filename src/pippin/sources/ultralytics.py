"""What an Ultralytics model says of itself. The library is never imported here."""

import copy
from collections.abc import Sequence
from typing import Any


def _is_of(model: Any, class_name: str) -> bool:
    kinds = ((each.__module__.partition(".")[0], each.__name__) for each in type(model).__mro__)
    return ("ultralytics", class_name) in kinds


def is_ultralytics(model: Any) -> bool:
    return _is_of(model, "BaseModel")


def network_of(source: Any) -> Any:
    """A `YOLO` object predicts from files, and puts its network in eval mode only then."""
    if not (_is_of(source, "Model") and is_ultralytics(source.model)):
        return source
    return copy.deepcopy(source.model).eval() if source.model.training else source.model


def image_size(model: Any) -> tuple[int, int]:
    """The height and width that it was trained at, in whole strides."""
    arguments = getattr(model, "args", {})
    size = (arguments if isinstance(arguments, dict) else vars(arguments)).get("imgsz", 640)
    sides, stride = [size] if isinstance(size, int) else size, int(model.stride.max())
    return sides[0] + -sides[0] % stride, sides[-1] + -sides[-1] % stride


def swift_metadata(model: Any, size: Sequence[int]) -> dict[str, str]:
    """What Ultralytics' own Swift and Python libraries read from a package."""
    found = {
        "names": model.names,
        "stride": int(model.stride.max()),
        "batch": 1,
        "imgsz": list(size),
    }
    for name, holder in (
        ("task", model),
        ("kpt_shape", model.model[-1]),
        ("end2end", model.model[-1]),
    ):
        if hasattr(holder, name):
            found[name] = getattr(holder, name)
    return {name: str(value) for name, value in found.items()}
