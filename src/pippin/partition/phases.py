"""Orders calls into phases that alternate: the CPU's are even, and Core ML's are odd.

A call never comes before its inputs, so there is no cycle. Each starts in the earliest phase that
it can, which makes the fewest segments. `torch.fx`'s own partitioner merges greedily, in quadratic
time, and can neither promise that nor keep calls together.
"""

import heapq
from collections.abc import Collection, Iterable, Mapping, Sequence

from torch import fx

from pippin.partition.values import elements


class Phases:
    def __init__(
        self, calls: Sequence[fx.Node], on_cpu: Collection[fx.Node], parts: Mapping[fx.Node, int]
    ) -> None:
        """A call of part n, from 0, comes no earlier than segment n."""
        self._on_cpu, self._parts = on_cpu, parts
        self._units = {call: [call] for call in calls}
        """For each call, those that must share its phase."""
        self.of: dict[fx.Node, int] = {}
        for call in calls:
            self.of[call] = self._earliest(call)

    def keep_together(self, group: Collection[fx.Node]) -> bool:
        """Puts these calls in one segment, unless that would make a cycle through the CPU."""
        if any(call in self._on_cpu for call in group):
            return False
        *others, largest = sorted(self._units_of(group), key=len)
        if not self._align([*others, largest]):
            return False
        for unit in others:
            largest += unit
            self._units.update(dict.fromkeys(unit, largest))
        return True

    def delay_toward_users(self, results: set[fx.Node], constants: set[fx.Node]) -> None:
        """Moves calls to the segment that needs them, wherever no more data then has to cross."""
        for unit in self._units_of(reversed(self.of)):
            members = set(unit)
            if unit[0] in self._on_cpu or unit[0] in self._parts or not members.isdisjoint(results):
                continue
            users = [u for each in unit for u in each.users if u in self.of and u not in members]
            first_use = min((self.of[user] for user in users), default=0)
            latest = first_use - 1 + first_use % 2
            if latest <= self.of[unit[0]]:
                continue
            taken = {item for each in unit for item in each.all_input_nodes} - constants - members
            given = {item for user in users for item in user.all_input_nodes} & members
            if elements(*taken) <= elements(*given):
                self.of.update(dict.fromkeys(unit, latest))

    def _units_of(self, calls: Iterable[fx.Node]) -> Iterable[list[fx.Node]]:
        return {id(self._units[call]): self._units[call] for call in calls}.values()

    def _align(self, units: list[list[fx.Node]]) -> bool:
        """Delays units to the latest of their phases, and then whatever has to follow them.

        If that delays one of the units again, they lie on a cycle, and nothing is changed.
        """
        phase, aligned = max(self.of[unit[0]] for unit in units), set(map(id, units))
        before: dict[fx.Node, int] = {}
        waiting: list[fx.Node] = []

        def delay(unit: list[fx.Node], to: int) -> None:
            for call in unit if to > self.of[unit[0]] else ():
                before.setdefault(call, self.of[call])
                self.of[call] = to
                for user in filter(self.of.__contains__, call.users):
                    heapq.heappush(waiting, user)

        for unit in units:
            delay(unit, phase)
        while waiting:
            call = heapq.heappop(waiting)  # In the graph's order, which finds a cycle soonest.
            unit, earliest = self._units[call], self._earliest(call)
            if earliest > phase and id(unit) in aligned:
                self.of.update(before)
                return False
            delay(unit, earliest)
        return True

    def _earliest(self, call: fx.Node) -> int:
        ready = max((self.of.get(item, 0) for item in call.all_input_nodes), default=0)
        ready = max(ready, 2 * self._parts.get(call, 0))
        is_in_core_ml = call not in self._on_cpu
        return ready + (ready % 2 != is_in_core_ml)
