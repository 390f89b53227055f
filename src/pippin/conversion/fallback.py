"""A package of Core ML segments, with a plan for the calls between them."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx, nn

from pippin.capture.api import capture
from pippin.capture.entries import Entry
from pippin.capture.program import Capture
from pippin.checker.detectors.placement import MOST_WEIGHT_BYTES
from pippin.conversion import sizes as named_sizes
from pippin.conversion.draft import Draft
from pippin.conversion.modules import Captured
from pippin.conversion.options import Options
from pippin.errors import PippinError, Refused
from pippin.lowering import Lowered, lower
from pippin.package.names import Names
from pippin.package.plan import Plan, Route
from pippin.package.types import Target
from pippin.partition import Partition, Split, log_refusals, partition
from pippin.partition.assertions import with_assertions_as_calls
from pippin.partition.parts import weight_count
from pippin.partition.routes import PlanHost, RouteWriter
from pippin.runtime.model import VARIANT_MARK
from pippin.runtime.pure_ops import is_built_in


class _Variant(NamedTuple):
    """An entry point at one choice of sizes."""

    capture: Capture
    sizes: Mapping[sympy.Symbol, int]
    checks: Mapping[fx.Node, str]


def fallback_draft(entries: Mapping[str, Entry], options: Options) -> Draft:
    """A model that converts whole still gives an ordinary package."""
    captured = Captured(entries, options)
    try:
        return whole_draft(captured)
    except Refused:
        return _partitioned_draft(captured)


def whole_draft(captured: Captured) -> Draft:
    """Leaves nothing to the CPU. In the `ane` layout, a large model is a chain of segments."""
    functions = captured.lower()
    if all(_parts(each, captured.options) == 1 for each in captured.captures.values()):
        return captured.draft(functions)
    return _partitioned_draft(captured)


def _parts(capture: Capture, options: Options) -> int:
    if options.parts is not None:
        return options.parts
    if options.layout != "ane" or options.given("images", "labels"):
        return 1
    bits = options.compression.most_bits if options.compression else 16
    size = weight_count(capture) * bits / 8
    # With room for the parts to differ.
    return 1 if size <= MOST_WEIGHT_BYTES else math.ceil(1.2 * size / MOST_WEIGHT_BYTES)


def _partitioned_draft(captured: Captured) -> Draft:
    options = captured.options
    options.forbid(("detector",), "a partitioned package cannot be a stage of a pipeline")
    options.forbid(("images", "labels"), "a partitioned package takes and gives only arrays")
    if options.target < Target.IOS18:
        raise PippinError(
            "Segments are functions of the package, which Core ML has only from ios18. Pass"
            ' target="ios18", or write a .pte file.'
        )
    variants = dict(_variants(captured))
    cuts = _partition_all(variants, options, ())
    if shared := _held_unalike(cuts.values()):
        cuts = _partition_all(variants, options, shared)

    functions: dict[str, Lowered] = {}
    routes: dict[str, Route] = {}
    attachments: dict[str, bytes] = {}
    names = Names(variants)
    for name, cut in cuts.items():
        stem = name.replace(VARIANT_MARK, "_")
        own = {
            names.claim(f"{stem}_segment{number}"): segment.lowered
            for number, segment in enumerate(cut.segments, 1)
        }
        writer = RouteWriter(cut, list(own), variants[name].sizes)
        routes[name] = writer.route
        attachments |= writer.attachments
        functions |= own
    planned = (call.op for route in routes.values() for call in route.calls())
    if options.compression and options.verify and not all(map(is_built_in, planned)):
        raise PippinError("Compression cannot be measured across a custom op. Pass verify=False.")
    functions = functions or {"unused": _placeholder(options.target)}
    draft = captured.draft(functions, custom_ops(captured.captures.values()))
    shell = draft.parts[0].shell
    Plan(routes=routes).store(shell)
    shell.attachments.update(attachments)
    draft.split = split = Split.of(cuts)
    draft.log = lambda: log_refusals(split.refusals)
    return draft


def _variants(captured: Captured) -> Iterator[tuple[str, _Variant]]:
    for name, each in captured.captures.items():
        checked, checks = with_assertions_as_calls(each)
        rows = captured.rows.get(name) or [{}]
        for row in rows:
            variant = named_sizes.variant_name(name, row) if len(rows) > 1 else name
            yield variant, _Variant(checked, named_sizes.by_symbol(row, each), checks)


def custom_ops(captures: Iterable[Capture]) -> dict[str, Any]:
    """The source's own ops, as `load` takes them."""
    targets = (node.target for each in captures for node in each.graph.nodes)
    ops = (op.overloadpacket for op in targets if isinstance(op, torch._ops.OpOverload))
    return {str(op): op for op in ops if not is_built_in(str(op))}


def _partition_all(
    variants: Mapping[str, _Variant], options: Options, host_states: Collection[str]
) -> dict[str, Partition]:
    return {
        name: partition(
            each.capture,
            options.target,
            each.sizes,
            host=PlanHost(),
            on_cpu=each.checks,
            host_states=host_states,
            precise=options.precision == "float32",
            parts=_parts(each.capture, options),
        )
        for name, each in variants.items()
    }


def _held_unalike(cuts: Collection[Partition]) -> set[str]:
    """Functions can share a state only if they declare the same ones. Failing that, all states."""
    company = defaultdict(set)
    for cut in cuts:
        for state in cut.host_states:
            company[state.name].add(frozenset[str]())
        for segment in cut.segments:
            names = frozenset(state.name for state in segment.states)
            for name in names:
                company[name].add(names)
    return set(company) if any(len(found) > 1 for found in company.values()) else set()


def _placeholder(target: Target) -> Lowered:
    """A package needs a function, even where every call is on the CPU."""
    return lower(capture(nn.Identity().eval(), (torch.zeros(1),)), target)
