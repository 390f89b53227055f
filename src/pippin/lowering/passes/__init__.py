"""What turns a lowered function into the one that is saved."""

from dataclasses import replace
from enum import IntEnum

from pippin.lowering.lowered import Lowered
from pippin.lowering.passes.boundary import complete_boundary
from pippin.lowering.passes.expansion import with_expansions
from pippin.lowering.passes.lean import make_lean
from pippin.lowering.passes.naming import name_variables
from pippin.lowering.passes.neural_engine import with_fewer_exits
from pippin.lowering.passes.plan import Plan
from pippin.lowering.passes.precision import with_precision
from pippin.lowering.passes.scaling import with_shifts
from pippin.lowering.passes.unsafe import Hazards
from pippin.lowering.passes.workarounds import avoid_device_faults, read_writes_back
from pippin.package.program import Function, Operand, Operation


class Caution(IntEnum):
    """What stays in fp32 before anything is measured. Each includes those before it."""

    CERTAIN = 0
    """Ops that are known to go wrong in fp16."""
    UNPROVEN = 1
    """Ops that can, unless bounds show that they do not."""
    OUTSIDE_LAYERS = 2
    """Code before the first layer, after the last, and on state."""
    EVERYTHING = 3


def hazards(lowered: Lowered, caution: Caution) -> list[set[Operation]]:
    """Optimizes the function in place, and gives the ops that each level up to `caution` keeps."""
    make_lean(lowered.function.block, lowered.exact)
    if caution is Caution.EVERYTHING:
        return []
    found = Hazards(lowered)
    finders = found.certain, found.unproven, found.outside_layers
    levels = [find() for find in finders[: caution + 1]]
    return with_fewer_exits(lowered, found.flow, levels) if lowered.is_for_neural_engine else levels


def static_plan(lowered: Lowered, caution: Caution) -> Plan:
    """The plan that the graph alone gives."""
    exact = frozenset().union(*hazards(lowered, caution))
    return Plan(exact, is_full=caution is Caution.EVERYTHING)


def finish(lowered: Lowered, plan: Plan, copies: dict[Operand, Operand] | None = None) -> Function:
    """A new function, ready to write. `copies` is told what each variable has become in it."""
    function, plan = with_shifts(lowered.function, plan)
    narrow = {op for op in plan.expanded if not plan.is_wide(op)}
    function = replace(function, block=with_expansions(function.block, narrow))
    finished, made = with_precision(function, plan)
    if copies is not None:
        copies.update(made)
    avoid_device_faults(finished)
    complete_boundary(finished)
    read_writes_back(finished)
    name_variables(finished)
    return finished
