"""Orders calls into phases that alternate: the CPU's are even, and Core ML's are odd.

A call never comes before its inputs, so there is no cycle. Each starts in the earliest phase that
it can, which makes the fewest segments. `torch.fx`'s own partitioner merges greedily, in quadratic
time, and can neither promise that nor keep calls together.
"""

from collections.abc import Collection, Sequence

from torch import fx

from pippin.partition.values import elements

Group = Sequence[fx.Node]


class Phases:
    def __init__(self, calls: Sequence[fx.Node], on_cpu: Collection[fx.Node]) -> None:
        self._calls = calls
        self._on_cpu = on_cpu
        self._groups: list[Group] = []
        self.of = self._earliest({})

    def keep_together(self, group: Group) -> bool:
        """Puts these calls in one segment, unless that would make a cycle through the CPU."""
        if any(call in self._on_cpu for call in group):
            return False
        phases, groups = self.of, [*self._groups, group]
        split = [] if _is_whole(group, phases) else [group]
        # Delaying one group may delay part of another. A cycle would go on delaying this one.
        for _ in groups:
            if not split:
                break
            delays = {call: max(map(phases.__getitem__, each)) for each in split for call in each}
            phases = self._earliest(phases | delays)
            split = [each for each in groups if not _is_whole(each, phases)]
            if not _is_whole(group, phases):
                return False
        if not split:
            self.of, self._groups = phases, groups
        return not split

    def delay_toward_users(self, results: set[fx.Node], constants: set[fx.Node]) -> None:
        """Moves calls to the segment that needs them, wherever no more data then has to cross."""
        units: dict[fx.Node, list[fx.Node]] = {call: [call] for call in self._calls}
        for group in self._groups:
            joined = list(dict.fromkeys(call for member in group for call in units[member]))
            units.update(dict.fromkeys(joined, joined))
        for call in reversed(self._calls):
            unit = units[call]
            if (
                call in self._on_cpu
                or call is not unit[-1]
                or any(each in results for each in unit)
            ):
                continue
            members = set(unit)
            users = [u for each in unit for u in each.users if u in self.of and u not in members]
            first_use = min((self.of[user] for user in users), default=0)
            latest = first_use - 1 + first_use % 2
            taken = {item for each in unit for item in each.all_input_nodes} - constants - members
            given = {item for user in users for item in user.all_input_nodes} & members
            if latest > self.of[call] and elements(*taken) <= elements(*given):
                self.of.update(dict.fromkeys(unit, latest))

    def _earliest(self, floors: dict[fx.Node, int]) -> dict[fx.Node, int]:
        phases: dict[fx.Node, int] = {}
        for call in self._calls:
            ready = max([floors.get(call, 0), *(phases.get(i, 0) for i in call.all_input_nodes)])
            is_in_core_ml = call not in self._on_cpu
            phases[call] = ready + (ready % 2 != is_in_core_ml)
        return phases


def _is_whole(group: Group, phases: dict[fx.Node, int]) -> bool:
    return len({phases[call] for call in group}) <= 1
