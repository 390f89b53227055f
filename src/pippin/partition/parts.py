"""Where to cut a model that is too large for the Neural Engine in one piece."""

import numpy as np
from torch import fx

from pippin.capture.nodes import needed_by
from pippin.capture.program import Capture
from pippin.errors import PippinError
from pippin.partition import values

# A cut may miss its even place by this share of a part, so that less data crosses it.
_SLACK = 0.1


def weight_count(capture: Capture) -> int:
    return int(_weights_by_call(capture)[1].sum())


def assign_parts(capture: Capture, count: int) -> dict[fx.Node, int]:
    """Each call's part, from 0. The parts have about equally many weights."""
    calls, sizes = _weights_by_call(capture)
    layers = np.flatnonzero(sizes)
    if not 1 <= count <= max(len(layers), 1):
        raise PippinError(f"This model can be cut into 1 to {len(layers) or 1} parts, not {count}.")
    place = {call: index for index, call in enumerate(calls)}
    change = np.zeros(len(calls) + 1)
    for call, index in place.items():
        last = max((place[user] for user in call.users if user in place), default=index)
        # Several results of one call cannot cross as one feature.
        cost = 1 << 40 if values.why_not_a_feature(call, {}) else values.elements(call)
        change[index + 1] += cost
        change[last + 1] -= cost
    crossing, before, share = change.cumsum(), np.append(0, sizes.cumsum()), sizes.sum() / count
    cuts = [0]
    for part in range(1, count):
        # Each part keeps at least one layer.
        start, stop = layers[layers >= cuts[-1]][0] + 1, layers[part - count] + 1
        misses = np.abs(before[start:stop] - part * share)
        near = misses <= misses.min() + _SLACK * share
        cuts.append(start + int(np.lexsort((misses, crossing[start:stop], ~near))[0]))
    return {call: int(np.searchsorted(cuts, at, "right")) - 1 for call, at in place.items()}


def _weights_by_call(capture: Capture) -> tuple[list[fx.Node], np.ndarray]:
    """The calls in order, and the number of weights that each is the first to read."""
    constants = values.constant_nodes(capture, ())
    live = needed_by([*capture.outputs.values(), *(state.after for state in capture.states)])
    calls = [n for n in capture.graph.nodes if n in live and n.op == "call_function"]
    calls = [call for call in calls if call not in constants]
    unread, sizes = set(capture.weights), []
    for call in calls:
        read = unread.intersection(needed_by(call.all_input_nodes, within=constants))
        unread -= read
        sizes.append(values.elements(*read))
    return calls, np.array(sizes, np.int64)
