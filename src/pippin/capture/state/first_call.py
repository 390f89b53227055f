"""State that the first call makes, where an attribute starts as None, empty or as a flag.

The first call is traced, and then really made, which leaves the model as every later call finds
it. That call is traced too, and the two graphs become one.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pippin.capture import nesting
from pippin.capture.nodes import SYMBOLIC, is_draw, value_sources
from pippin.capture.sizes.guards import SizeCheck
from pippin.capture.state.objects import ObjectSnapshot
from pippin.capture.state.places import ByValue, Change, outline
from pippin.capture.state.unchanged import Snapshot
from pippin.capture.trace.changes import has_same_form
from pippin.capture.trace.comparison import differ_when_run
from pippin.capture.trace.merging import Unmergeable, constant_node, held_node, with_selection
from pippin.capture.trace.result import Trace
from pippin.sources.mapping import InFloat32


class FirstCalls:
    def __init__(self, checks: Mapping[str, SizeCheck], roots: Mapping[str, Any]) -> None:
        """Makes the first call. Raises `Unmergeable` unless that leaves the model one way only."""
        self._checks = checks
        makers = [check for check in checks.values() if _makes_state(check.trace)]
        if len({frozenset(x.path for x in _real(check.trace.changes)) for check in makers}) != 1:
            raise Unmergeable
        for change in (change for check in makers for change in check.trace.changes):
            has_size = any(isinstance(leaf, SYMBOLIC) for leaf in nesting.leaves(change.new))
            if has_size or isinstance(change.place, ByValue):
                raise Unmergeable
        before, source = makers[0].tracer.objects, makers[0].tracer.source
        snapshot = Snapshot(*roots.values())
        args, kwargs = nesting.cloned((source.args, source.kwargs))
        with torch.no_grad(), InFloat32():
            source.function(*args, **kwargs)
        snapshot.restore_tensors()
        self._at_start = {change.path: outline(change.old) for change in _real(before.changes())}
        self.objects = ObjectSnapshot(roots)
        self._made = {
            x: path for x, path in self.objects.tensors.items() if x not in before.tensors
        }
        if sorted(self._made.values()) != sorted(makers[0].trace.kept):
            raise Unmergeable
        self.started = torch.zeros((), dtype=torch.bool)
        self.objects.tensors[self.started] = "started"
        self.changing = {
            tensor
            for tensor, path in self._made.items()
            if any(_depends_on_data(check.trace, path) for check in makers)
        }
        """The tensors that the first call makes from its inputs."""

    def join(self, later: Mapping[str, SizeCheck], changing: set[Tensor]) -> None:
        """Makes each trace of a later call serve for the first too. `changing` is all state."""
        state = [tensor for tensor in self._made if tensor in changing]
        for tensor in state:
            tensor.data = torch.zeros(tensor.shape, dtype=tensor.dtype)
        pairs = {}
        for name, check in later.items():
            first = self._checks[name]
            pairs[name] = self._as_first(first.trace, state), self._as_later(check.trace, state)
            check.conditions += first.conditions
            check.assertions += first.assertions
            check.needs_verifying = True
        # Often a state of zeros does just what none did.
        needs_flag = any(_differ(*pair, later[name], state) for name, pair in pairs.items())
        for name, (first_trace, trace) in pairs.items():
            is_reset = self.is_reset(later[name].trace)
            if needs_flag and (is_reset or _makes_state(self._checks[name].trace)):
                for each in (first_trace, trace):
                    each.updates[self.started] = constant_node(each, self.started, not is_reset)
            if needs_flag:
                trace = with_selection(trace, first_trace, held_node(trace, self.started))
            later[name].trace = trace

    def is_reset(self, trace: Trace) -> bool:
        """Whether a later call puts the model back as it was at the start."""
        undone = {x.path: x.outline() for x in _real(trace.changes) if x.path in self._at_start}
        return undone == self._at_start

    def _as_first(self, trace: Trace, state: list[Tensor]) -> Trace:
        """With what the call makes as updates of the tensors that stand there now."""
        updates = {x: node for x, node in trace.updates.items() if x in self.objects.tensors}
        if not _makes_state(trace):
            return replace(trace, updates=updates, kept={})
        updates |= {tensor: trace.kept[self._made[tensor]] for tensor in state}
        if not all(has_same_form(tensor, updates[tensor].meta["val"]) for tensor in state):
            raise Unmergeable
        return replace(trace, updates=updates, kept={})

    def _as_later(self, trace: Trace, state: list[Tensor]) -> Trace:
        """With zeros for the state in a reset, and with the Python settled."""
        if self.is_reset(trace):
            zeros = {tensor: constant_node(trace, tensor, 0) for tensor in state}
            return replace(trace, updates=trace.updates | zeros, replaced=[], changes=[])
        if any(x.path in self._at_start for x in _real(trace.changes)):
            raise Unmergeable
        return replace(trace, changes=[])


def _differ(first: Trace, later: Trace, check: SizeCheck, state: list[Tensor]) -> bool:
    """Whether a later call on a state of zeros does otherwise than the first call."""
    flexible = check.tracer.source.dims.flexible
    inputs = check.tracer.source.inputs_at({name: dim.traced for name, dim in flexible.items()})
    zeros = {x: constant_node(first, x, 0) for x in state if x in later.updates}
    return differ_when_run(later, replace(first, updates=zeros | first.updates), inputs, True)


def _makes_state(trace: Trace) -> bool:
    return bool(_real(trace.changes))


def _real(changes: list[Change]) -> list[Change]:
    """Without those that put an equal value in the place of another."""
    return [change for change in changes if change.outline() != outline(change.old)]


def _depends_on_data(trace: Trace, path: str) -> bool:
    """Whether what a call keeps comes from its inputs, their sizes, state or noise."""
    return any(
        node in trace.inputs
        or trace.held.get(node) in trace.updates
        or is_draw(node)
        or isinstance(node.meta.get("val"), SYMBOLIC)
        for node in value_sources([trace.kept[path]])
    )
