"""State, and what each compute unit makes of it."""

from pippin.checker.detectors.registry import in_function
from pippin.checker.detectors.shapes import listing
from pippin.checker.graph import Graph, conflict, operand_type, size_of, tensor
from pippin.checker.rules import Hit, Hits
from pippin.package.flow import SLICES
from pippin.package.program import Operation
from pippin.package.types import DType, Target

_WIDTH_MULTIPLE = 32
_FAILED_WRITE = 128


@in_function("H-STATE-TYPE")
def state_types(graph: Graph) -> Hits:
    if graph.states and graph.model.target < Target.IOS18:
        yield Hit(f"state needs {Target.IOS18}, and the target is {graph.model.target}")
    for state in graph.states:
        if tensor(state).dtype is not DType.FP16 or tensor(state).size is None:
            yield Hit(f"state `{state.name}` is {tensor(state)}, not fp16 of a fixed shape")
    for feature in graph.interface.states:
        if feature.ranges or feature.enumerated:
            yield Hit(f"state `{feature.name}` is described as flexible")
        if feature.optional or feature.default is not None:
            yield Hit(f"state `{feature.name}` is optional or has a default")
    for op in graph.of("write_state"):
        held, written = operand_type(op, "input"), operand_type(op, "data")
        if held.dtype is not written.dtype or conflict(held.shape, written.shape):
            yield Hit(f"it writes {written} to a state of {held}", op)


@in_function("H-STATE-MIX")
def fixed_beside_ranges(graph: Graph) -> Hits:
    fixed = [each for each in graph.interface.inputs if not (each.ranges or each.enumerated)]
    if graph.states and fixed and (ranged := graph.range_inputs):
        yield Hit(f"there is state, with ranges for {listing(ranged)} but not for {listing(fixed)}")


@in_function("H-STATE-CONST")
def constant_writes(graph: Graph) -> Hits:
    for op in graph.of("write_state"):
        if graph.is_constant(op.operand("data")):
            yield Hit(f"it writes a constant to `{op.operand('input').name}`", op)


@in_function("H-STATE-ALIAS")
def returned_writes(graph: Graph) -> Hits:
    for op in graph.of("write_state"):
        if (data := op.operand("data")) in graph.returned:
            yield Hit(f"it writes `{data.name}`, which is also an output", op)


@in_function("H-STATE-ANE-FLEX")
def state_with_ranges(graph: Graph) -> Hits:
    if graph.states and (ranged := graph.range_inputs):
        yield Hit(
            f"state is used with ranges for {listing(ranged)}, and `{graph.units}` allows the"
            " Neural Engine"
        )


@in_function("H-STATE-ANE-32")
def state_widths(graph: Graph) -> Hits:
    for state in graph.states:
        if (width := size_of(tensor(state), -1) or 0) % _WIDTH_MULTIPLE:
            yield Hit(f"state `{state.name}` is {width} wide, no multiple of {_WIDTH_MULTIPLE}")


@in_function("H-STATE-ANE-N")
def state_count(graph: Graph) -> Hits:
    if len(graph.states) > 1:
        yield Hit(f"there are {len(graph.states)} states")


@in_function("H-STATE-ANE-SHIFT")
def shifted_state(graph: Graph) -> Hits:
    for op in graph.of("write_state"):
        joined = graph.producer(graph.behind(op.operand("data"), ["cast", "identity"]), "concat")
        for piece in joined.inputs["values"] if joined else ():
            is_slice = graph.producer(graph.behind(piece, ["cast"]), *SLICES)
            if is_slice and graph.producer(graph.behind(piece), "read_state"):
                yield Hit(f"it shifts `{op.operand('input').name}` with a slice and `concat`", op)
                break


@in_function("H-STATE-ANE-SINK")
def unread_writes(graph: Graph) -> Hits:
    unread = {}
    for op in graph.complete:
        if op.type == "write_state":
            unread[op.operand("input")] = op
        elif op.type == "read_state" and (graph.after(op) or op.outputs[0] in graph.returned):
            unread.pop(op.operand("input"), None)
    for state, op in unread.items():
        yield Hit(f"nothing reads `{state.name}` after it", op)


@in_function("W-STATE-CPU")
def many_updated_states(graph: Graph) -> Hits:
    if len(graph.states) >= 3 and _state_updates(graph):
        yield Hit(f"there are {len(graph.states)} states, updated with `slice_update`")


@in_function("N-STATE")
def state_layout(graph: Graph) -> Hits:
    for state in graph.states:
        if len(tensor(state).shape) != 4:
            yield Hit(f"state `{state.name}` is {tensor(state)}, not of rank 4")
    for op in _state_updates(graph):
        positions = size_of(operand_type(op, "update"), -2) or 0
        if _FAILED_WRITE <= positions != size_of(operand_type(op), -2):
            yield Hit(f"it writes {positions} positions at once", op)


def _state_updates(graph: Graph) -> list[Operation]:
    return [
        op
        for op in graph.of("slice_update")
        if graph.producer(graph.behind(op.operand("x")), "read_state")
    ]
