"""What turns a lowered function into the one that is saved."""

from collections.abc import Iterable

from pippin.lowering.lowered import Lowered
from pippin.lowering.passes.boundary import complete_boundary
from pippin.lowering.passes.flow import users_in
from pippin.lowering.passes.lean import make_lean
from pippin.lowering.passes.masks import masking_operations
from pippin.lowering.passes.naming import name_variables
from pippin.lowering.passes.precision import with_precision
from pippin.lowering.passes.unsafe import unsafe_in_half
from pippin.package.program import Function, Operation


def finish(lowered: Lowered, *, half: bool, keep: Iterable[Operation] = ()) -> Function:
    """A new function, ready to write. With `half`, fp16 but for unsafe ops and those in `keep`."""
    function = lowered.function
    make_lean(function.block, lowered.exact)
    if half:
        users = users_in(function.block)
        masking = masking_operations(function.block, users)
        unsafe = unsafe_in_half(function.block, users, masking)
        finished = with_precision(function, {*lowered.exact, *unsafe, *keep}, masking)
    else:
        finished = with_precision(function, None)
    complete_boundary(finished)
    name_variables(finished)
    return finished
