"""Reads the calls that users give as samples or for calibration."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pippin.errors import PippinError
from pippin.runtime import features, files
from pippin.runtime.model import LoadedModel, entry_of


def listed(given: Any) -> Iterable[Any]:
    """Several calls, or one that was given alone."""
    is_one = isinstance(given, Mapping | str) or hasattr(given, "shape")
    return [given] if is_one or not isinstance(given, Iterable) else given


def read_call(
    loaded: LoadedModel, item: Any, entries: Iterable[str] = ()
) -> tuple[str, dict[str, Any]]:
    """The first entry point that takes `item`, and the value of each feature, not yet rounded.

    It is arguments in order, arguments or features by name, one argument, or a file.
    """
    problems = []
    for entry in entries or dict.fromkeys(
        map(entry_of, [*loaded.functions, *loaded.package.functions])
    ):
        model = loaded.entry(entry)
        takes = model.interface.inputs
        needed = {feature.name for feature in takes if not feature.may_be_omitted}
        try:
            if isinstance(item, Path):
                named = files.read_inputs([str(item)], takes)
            elif not isinstance(item, Mapping):
                named = model.inputs(*(item if isinstance(item, tuple | list) else [item]))
            elif needed <= item.keys() <= {feature.name for feature in takes}:
                named = dict(item)
            else:
                named = model.inputs(**item)
            # A precision is chosen later, so floats need not fit the one that the package has now.
            inputs = features.to_tensors(named, [features.in_float32(each) for each in takes])
            model.function_for(inputs)
            if spoiled := [name for name, value in inputs.items() if value.isnan().any()]:
                raise PippinError(f"{spoiled[0]} holds NaN.")
        except PippinError as error:
            problems.append(error)
        else:
            return entry, inputs
    raise problems[0]
