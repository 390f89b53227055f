"""Gets past a cache that earlier calls have filled, so that sizes stay flexible.

A trace that finds its size in the cache has the cached tensors built in. One that misses computes
them from the size, and so can stand for all sizes.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from pippin.capture.sizes.guards import SizeCheck
from pippin.capture.trace.result import Trace, TraceError
from pippin.capture.trace.tracer import Tracer
from pippin.errors import Refused


def check_sizes(tracer: Tracer, trace: Trace) -> SizeCheck:
    """The check of this trace, or of one at other sizes that misses the cache and fares better."""
    try:
        check = SizeCheck(tracer, trace)
    except Refused:
        if better := _on_a_miss(tracer, trace, _neighbours(tracer, trace)):
            return better
        raise
    is_held_back = check.conditions and check.refilled_at
    return (_on_a_miss(tracer, trace, check.refilled_at) if is_held_back else None) or check


def _neighbours(tracer: Tracer, trace: Trace) -> dict[str, int]:
    """Sizes next to those that the model's Python has fixed by comparing them."""
    tested = {s for guard in trace.guards if guard.is_own for s in guard.condition.free_symbols}
    flexible = tracer.source.dims.flexible
    fixed = {
        name: flexible[name]
        for name, symbol in trace.symbols.items()
        if symbol in tested and trace.shape_env.replace(symbol).is_number
    }
    return {name: x.next_to(x.traced) for name, x in fixed.items()}


def _on_a_miss(tracer: Tracer, trace: Trace, sizes: Mapping[str, int]) -> SizeCheck | None:
    dims = tracer.source.dims
    flexible = {name: replace(x, moved_to=sizes.get(name)) for name, x in dims.flexible.items()}
    moved = replace(tracer, source=replace(tracer.source, dims=replace(dims, flexible=flexible)))
    with suppress(TraceError, Refused):
        if sizes and len((other := moved.trace()).changes) > len(trace.changes):
            check = SizeCheck(moved, other)
            return None if check.conditions else check
    return None
