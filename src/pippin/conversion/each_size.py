"""For code that no one graph serves at every listed size: a capture for each combination."""

from collections.abc import Mapping
from dataclasses import replace

from torch.export import ExportedProgram

from pippin.capture.api import trace_input
from pippin.capture.entries import Entry
from pippin.capture.sizes.dims import Multiple
from pippin.capture.trace.failures import FailsInPyTorch
from pippin.conversion.draft import Draft
from pippin.conversion.fallback import whole_draft
from pippin.conversion.modules import capture_modules
from pippin.conversion.obstacles import with_later_obstacles
from pippin.conversion.options import Options
from pippin.conversion.sizes import Combination, combinations, restricted, variant_name
from pippin.errors import Refused


def draft_at_any_sizes(entries: Mapping[str, Entry], options: Options) -> Draft:
    captured = None
    try:
        captured = capture_modules(entries, options)
        return whole_draft(captured)
    except Refused as refused:
        is_about_sizes = any(refusal.code == "flexible-size" for refusal in refused.refusals)
        if options.sizes is None or not is_about_sizes:
            raise refused if captured else with_later_obstacles(refused, entries, options) from None
        if (fixed := _at_each_size(entries, combinations(options.sizes))) is None:
            raise
        try:
            return whole_draft(capture_modules(fixed, replace(options, sizes=None)))
        except FailsInPyTorch:
            # The first refusal names the size that the model does not take.
            raise refused from None


def _at_each_size(entries: Mapping[str, Entry], rows: list[Combination]) -> dict[str, Entry] | None:
    """None unless each entry is Python that can be run again, and all its sizes are listed."""
    fixed = {}
    for name, entry in entries.items():
        source = trace_input(entry.model, *entry.example(), entry.dynamic_shapes)
        dims = source.dims
        if (
            (dims.flexible and isinstance(entry.model, ExportedProgram))
            or not dims.flexible.keys() <= rows[0].keys()
            or any(isinstance(form, Multiple) for form in dims.forms)
        ):
            return None
        own = restricted(rows, dims.flexible)
        own.sort(key=lambda row: any(row[dim] != dims.flexible[dim].example for dim in row))
        for row in own:
            variant = variant_name(name, row) if len(own) > 1 else name
            args, kwargs = source.at(row)
            fixed[variant] = replace(entry, args=args, kwargs=kwargs, dynamic_shapes=None)
    return fixed
