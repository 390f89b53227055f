"""The partitioner. It lowers the segments that it proposes, and moves out what is refused."""

import operator
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import sympy
import torch
from torch import fx

from pippin.capture.nodes import needed_by
from pippin.capture.program import Capture, State
from pippin.errors import Refusal, Refused
from pippin.lowering import Lowered, lower
from pippin.package.names import Names
from pippin.package.types import Target
from pippin.partition import values
from pippin.partition.host import Host
from pippin.partition.parts import assign_parts
from pippin.partition.phases import Phases
from pippin.partition.result import Gap, Partition, Segment, Step
from pippin.partition.sizes import localize_sizes

_TOO_SMALL = "its segment would cost more in transfers than it saves"
_NO_INPUTS = "its segment would have no input, which Core ML allows only from ios18"


def partition(
    capture: Capture,
    target: Target,
    sizes: Mapping[sympy.Symbol, int] | None = None,
    *,
    host: Host | None = None,
    on_cpu: Mapping[fx.Node, str] | None = None,
    host_states: Collection[str] = (),
    precise: bool = False,
    parts: int = 1,
) -> Partition:
    """Cuts a capture into as few Core ML segments as it can, and the gaps between them.

    Args:
        capture: It has no assertions: see `with_assertions_as_calls`.
        sizes, precise: As `lower` takes them.
        on_cpu: Calls to leave out of Core ML, each with the reason.
        host_states: The names of states that no segment may hold.
        parts: Into how many segments to cut it even where nothing is refused.
    """
    host, sizes = host or Host(), sizes or {}
    if unmet := capture.unmet(sizes):
        raise Refused(unmet)
    if not host.takes_graph_as_is:
        localize_sizes(capture.graph)
    cutter = _Cutter(capture, target, precise, sizes, host, dict(on_cpu or {}), set(host_states))
    cutter.parts = assign_parts(capture, parts) if parts != 1 else {}
    while (steps := cutter.attempt()) is None:
        pass
    return Partition(capture, steps, cutter.names, cutter.refusals, cutter.reasons)


class _Cutter:
    """Searches for a partition. Each failed attempt moves a call or a state to the host."""

    def __init__(
        self,
        capture: Capture,
        target: Target,
        precise: bool,
        sizes: Mapping[sympy.Symbol, int],
        host: Host,
        reasons: dict[fx.Node, str],
        host_states: set[str],
    ) -> None:
        self._capture, self._host = capture, host
        self._target, self._precise, self._sizes = target, precise, sizes
        self.reasons = reasons
        self.refusals: dict[fx.Node, Refusal] = {}
        self.parts: Mapping[fx.Node, int] = {}
        self.names = _names(capture)
        self._host_states = host_states | _passed_on(capture)
        self._smallest = values.smallest_sizes(capture) | dict(sizes)
        self._nodes = {node.name: node for node in capture.graph.nodes}
        self._lowered: dict[object, Lowered] = {}
        results = [*capture.outputs.values(), *(state.after for state in capture.states), *reasons]
        live = self._nodes.values() if host.takes_graph_as_is else needed_by(results)
        self._live = {node for node in live if node.op not in ("placeholder", "output")}

    def attempt(self) -> list[Step] | None:
        constants = values.constant_nodes(self._capture, self.reasons)
        repeated = set(self._capture.weights) if self._host.takes_graph_as_is else constants
        calls = [n for n in self._nodes.values() if n in self._live and n not in repeated]
        groups = list(self._groups(calls, repeated))
        self._spread(groups)
        phases = Phases(calls, self.reasons, self.parts)
        parted = {
            call: reason
            for group, reason in groups
            if group[0] not in self.reasons and not phases.keep_together(group)
            for call in group
        }
        if parted:
            self.reasons |= parted
            return None
        held = [state for state in self._capture.states if self._place(state, phases)]
        results = self._results(held)
        phases.delay_toward_users(results, constants)

        by_phase, states_of = defaultdict(list), defaultdict(list)
        for call in calls:
            by_phase[phases.of[call]].append(call)
        for state in held:
            states_of[phases.of[state.after]].append(state)
        steps: list[Step] = []
        is_sound = True
        for phase in sorted(by_phase):
            states = states_of[phase]
            step = self._step(by_phase[phase], repeated, results, states)
            if phase % 2 == 0:
                steps.append(step)
            elif segment := self._segment(step, states, constants):
                steps.append(segment)
            else:
                is_sound = False
        return steps if is_sound and not self._dissolve(steps, constants) else None

    def _groups(
        self, calls: list[fx.Node], repeated: set[fx.Node]
    ) -> Iterator[tuple[list[fx.Node], str]]:
        """Yields the calls that must stay together: the maker and users of what cannot cross."""
        results = set(self._capture.outputs.values())
        wide = self._wide_integers()
        for node in self._nodes.values():
            users = [user for user in node.users if user in self._live and user not in repeated]
            is_call = node in self._live and node not in repeated
            if not is_call and (node.op != "placeholder" or node in repeated):
                continue
            if fault := "may not fit int32" if node in wide else self._why_not_passed(node):
                reason = f"{self.names[node]} {fault}, and so cannot enter or leave Core ML"
                if not is_call:
                    self.reasons |= {u: self.reasons.get(u, reason) for u in users}
                    continue
                if node in results:
                    self.reasons.setdefault(node, reason)
                yield [node, *users], reason
        yield from self._host.other_groups()

    def _why_not_passed(self, node: fx.Node) -> str | None:
        return values.why_not_a_feature(node, self._smallest) or self._host.why_not_passed(node)

    def _wide_integers(self) -> set[fx.Node]:
        """The int64 values that follow from a call which was refused as too wide for int32."""
        wide = {node for node, refusal in self.refusals.items() if refusal.code == "integer-range"}
        for node in self._nodes.values() if wide else ():
            if getattr(node.meta.get("val"), "dtype", None) is not torch.int64:
                wide.discard(node)
            elif not wide.isdisjoint(node.all_input_nodes):
                wide.add(node)
        return wide

    def _spread(self, groups: list[tuple[list[fx.Node], str]]) -> None:
        """Moves each group that has a call on the CPU there whole."""
        groups_of = defaultdict(list)
        for group, reason in groups:
            for call in group:
                groups_of[call].append((group, reason))
        waiting = list(self.reasons)
        while waiting:
            cause = waiting.pop()
            for group, reason in groups_of.pop(cause, ()):
                moved = [call for call in group if call not in self.reasons]
                # A call with several results is there for whatever put one of them there.
                is_unpacked = cause.target is operator.getitem and cause.args[0] is group[0]
                self.reasons |= dict.fromkeys(moved, self.reasons[cause] if is_unpacked else reason)
                waiting += moved

    def _place(self, state: State, phases: Phases) -> bool:
        """Whether one segment can read and write this state."""
        group = self._host.calls_around(state)
        if group is None or state.name in self._host_states:
            return False
        placed = [call for call in group if call in phases.of]
        return state.after in placed and phases.keep_together(placed)

    def _results(self, held: list[State]) -> set[fx.Node]:
        """The values that the host is left with."""
        names = {state.name for state in held}
        kept = (state.after for state in self._capture.states if state.name not in names)
        return {*self._capture.outputs.values(), *kept}

    def _step(
        self, calls: list[fx.Node], repeated: set[fx.Node], results: set[fx.Node], held: list[State]
    ) -> Gap:
        inside = {*calls, *(state.before for state in held)}
        read = dict.fromkeys(item for call in calls for item in call.all_input_nodes)
        outputs = [
            call
            for call in calls
            if call in results or any(u in self._live and u not in inside for u in call.users)
        ]
        return Gap(calls, [n for n in read if n not in inside and n not in repeated], outputs)

    def _segment(self, step: Step, states: list[State], constants: set[fx.Node]) -> Segment | None:
        """Lowers a step. If it cannot, moves a call or a state to the host and returns None."""
        if not step.outputs:
            self._host_states.update(state.name for state in states)
            self.reasons |= {} if states else dict.fromkeys(step.calls, _TOO_SMALL)
            return None
        if not step.inputs and not states and self._target < Target.IOS18:
            self.reasons |= dict.fromkeys(step.calls, _NO_INPUTS)
            return None
        key = (*step.calls, None, *step.inputs, None, *step.outputs, *(s.name for s in states))
        if key not in self._lowered:
            weights = self._weights(step, constants)
            part = replace(
                self._capture,
                inputs={self.names[node]: node for node in step.inputs},
                outputs={self.names[node]: node for node in step.outputs},
                weights={node: self._capture.weights[node] for node in weights},
                states=states,
            )
            try:
                self._lowered[key] = lower(part, self._target, self._sizes, precise=self._precise)
            except Refused as refused:
                self._move(refused, states)
                return None
        return Segment(step.calls, step.inputs, step.outputs, states, self._lowered[key])

    def _weights(self, step: Step, constants: set[fx.Node]) -> list[fx.Node]:
        read = (item for call in step.calls for item in call.all_input_nodes)
        behind = needed_by(read, within=constants.difference(step.inputs))
        return [node for node in behind if node in self._capture.weights]

    def _move(self, refused: Refused, states: list[State]) -> None:
        before = len(self.reasons) + len(self._host_states)
        state_names = {state.before: state.name for state in states}
        for refusal in refused.refusals:
            node = self._nodes.get(refusal.call)
            if node in state_names:
                self._host_states.add(state_names[node])
            elif node in self._live:
                self.refusals[node], self.reasons[node] = refusal, refusal.reason
        if len(self.reasons) + len(self._host_states) == before:
            raise refused

    def _dissolve(self, steps: list[Step], constants: set[fx.Node]) -> bool:
        """Moves out each segment, but the largest, that does less than an op per element moved."""
        segments = [step for step in steps if isinstance(step, Segment)]
        before = len(self.reasons)
        for segment in sorted(segments, key=Segment.arithmetic)[:-1]:
            # Weights count too, as a table that is only looked up is still best kept in Core ML.
            work = segment.arithmetic() + values.elements(*self._weights(segment, constants))
            is_tiny = work <= values.elements(*segment.inputs, *segment.outputs)
            if is_tiny and not segment.states and all(map(self._host.can_run, segment.calls)):
                self.reasons |= dict.fromkeys(segment.calls, _TOO_SMALL)
        return len(self.reasons) > before


def _passed_on(capture: Capture) -> set[str]:
    """The states whose value is returned as it was, or goes to another state too."""
    returned = set(capture.outputs.values())
    takers = Counter(state.after for state in capture.states)
    return {
        state.name
        for state in capture.states
        if state.before in returned or takers[state.before] or takers[state.after] > 1
    }


def _names(capture: Capture) -> dict[fx.Node, str]:
    features = [*capture.outputs.items(), *capture.inputs.items()]
    features += [(state.name, state.before) for state in capture.states]
    own = {node: name for name, node in features}
    names = Names(name for name, _ in features)
    for node in capture.graph.nodes:
        if node in capture.weights:
            own.setdefault(node, names.claim(capture.weights[node].name or node.name))
        elif node not in own:
            is_item = node.target is operator.getitem
            own[node] = names.claim(f"{node.args[0]}_{node.args[1]}" if is_item else node.name)
    return own
