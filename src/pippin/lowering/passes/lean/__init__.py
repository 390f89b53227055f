"""Rewrites that save ops. They wait for the whole graph, to know that a result has one user."""

from pippin.lowering.passes.dead_code import remove_dead_code
from pippin.lowering.passes.lean import activations, affine, layout, norms
from pippin.lowering.passes.lean.graph import Graph
from pippin.package.program import Block, Operation

# Each sweep offers every op, in order, to its rules. Patterns are found before their constants
# are folded away, and what could not be folded is merged last.
_SWEEPS = (
    (activations.fuse, norms.fuse_layer_norm, layout.pad_in_conv),
    (layout.cancel_transposes, affine.fold),
    (affine.as_batch_norm,),
)


def make_lean(block: Block, exact: set[Operation]) -> None:
    """Rewrites `block` in place. `exact` holds the ops that must stay in fp32, and may grow."""
    remove_dead_code(block)
    for rules in _SWEEPS:
        Graph(block, exact).sweep(rules)
        remove_dead_code(block)
