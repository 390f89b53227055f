"""Converts PyTorch modules and exported programs."""

from collections.abc import Mapping
from typing import Any

import torch

from pippin.capture.entries import Entry, capture_entries
from pippin.capture.program import Update
from pippin.capture.quantized import quantized_weights
from pippin.checker import check_model
from pippin.compression.calls import Call
from pippin.conversion import sizes as named_sizes
from pippin.conversion.draft import Draft
from pippin.conversion.images import mark_images
from pippin.conversion.options import LANGUAGE_OPTIONS, Options
from pippin.errors import PippinError, Refusal, Refused
from pippin.lowering import Lowered, lower
from pippin.package.metadata import Loading
from pippin.package.program import Model
from pippin.package.signature import Signature, Signatures
from pippin.runtime.model import entry_of
from pippin.verification import reference
from pippin.verification.calls import CallMaker, range_ends
from pippin.verification.reference import Reference

FALLBACK_ADVICE = "Or pass fallback=True (--fallback) to run these calls on the CPU."


class ModuleJob(Draft):
    def __init__(self, entries: Mapping[str, Entry], options: Options) -> None:
        options.forbid(
            LANGUAGE_OPTIONS, "only a causal language model, given with no example, takes that"
        )
        rows = None if options.sizes is None else named_sizes.combinations(options.sizes)
        self._entries = entries
        self.captures = capture_entries(entries)
        mark_images([capture.signature for capture in self.captures.values()], options.images or {})
        self._rows: dict[str, list[named_sizes.Combination]] = {}
        if rows:
            named_sizes.require_known(rows, list(self.captures.values()))
            for name, capture in self.captures.items():
                self._rows[name] = named_sizes.own_combinations(rows, capture)
        super().__init__(self._lower(options), options)
        self.computes_in_half = any(
            any(state.update is Update.IN_PARTS for state in capture.states)
            or any(
                getattr(node.meta.get("val"), "dtype", None) in (torch.float16, torch.bfloat16)
                for node in capture.graph.nodes
            )
            for capture in self.captures.values()
        )

    def _lower(self, options: Options) -> dict[str, Lowered]:
        functions: dict[str, Lowered] = {}
        refusals: list[Refusal] = []
        precise = options.precision == "float32"
        for name, capture in self.captures.items():
            try:
                if rows := self._rows.get(name):
                    is_alone = len(self.captures) == 1
                    functions |= named_sizes.lower_combinations(
                        name, capture, rows, options.target, is_alone, precise
                    )
                else:
                    functions[name] = lower(capture, options.target, precise=precise)
            except Refused as refused:
                refusals += refused.refusals
        if refusals:
            raise Refused(refusals, FALLBACK_ADVICE)
        return functions

    def describe(self, model: Model) -> None:
        signatures: dict[str, Signature] = {}
        for name, capture in self.captures.items():
            entry = entry_of(name)
            if signatures.setdefault(entry, capture.signature) != capture.signature:
                raise PippinError(
                    f"The results of {entry} differ in number or type from one listed size to"
                    " another. Return the same ones at every size, such as one stacked tensor."
                )
        Signatures(functions=signatures).store(model)
        if any(function.interface.states for function in model.functions.values()):
            _recommend_units(model)

    def examples(self) -> list[Call]:
        first = {call.entry: call for call in reversed(self._calls()[0])}
        return [Call(entry, call.inputs()) for entry, call in first.items()]

    def quantized_weights(self) -> dict[str, Any]:
        sources = (getattr(each.model, "__self__", each.model) for each in self._entries.values())
        return {name: held for each in sources for name, held in quantized_weights(each).items()}

    def needs_verifying(self) -> bool:
        return any(capture.needs_verifying for capture in self.captures.values())

    def make_reference(self) -> Reference:
        return Reference(*self._calls())

    def _calls(self) -> tuple[list[reference.Call], list[str]]:
        """Those to verify with, and a description of each that is skipped."""
        calls, skipped = [], []
        for name, capture in self.captures.items():
            entry = self._entries[name]
            maker = CallMaker(name, entry.runnable(), capture, entry.example())
            listed = [named_sizes.by_symbol(row, capture) for row in self._rows.get(name, ())]
            all_sizes = listed or range_ends(capture)
            if capture.example_sizes() in all_sizes:
                calls.append(maker.example)
            # A further call shows that the state was carried over.
            calls += maker.at([*all_sizes, *all_sizes[: bool(capture.states)]])
            skipped += maker.skipped
        return calls, skipped


def _recommend_units(model: Model) -> None:
    """Many forms of state are known to fail wherever the Neural Engine is allowed."""
    if any(finding.rule.startswith("H-STATE-ANE") for finding in check_model(model)):
        Loading(compute_units="cpu_and_gpu").store(model)
