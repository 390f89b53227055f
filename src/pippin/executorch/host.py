"""What ExecuTorch and its Core ML delegate ask of a partition."""

from collections.abc import Iterator

import torch
from torch import fx

from pippin.capture.program import Capture, State
from pippin.executorch.kernels import has_kernel
from pippin.executorch.strides import is_in_plain_order
from pippin.partition import Host

# The delegate copies these to and from the dtypes of the features, and fails on any other.
_PASSED = {
    *(torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64),
}


class DelegateHost(Host):
    takes_graph_as_is = True

    def __init__(self, capture: Capture, has_final_strides: bool) -> None:
        """Strides are final in the edge dialect, where every view has become a copy."""
        self._capture, self._has_final_strides = capture, has_final_strides

    def can_run(self, call: fx.Node) -> bool:
        return has_kernel(call.target)

    def why_not_passed(self, tensor: fx.Node) -> str | None:
        dtype = getattr(tensor.meta["val"], "dtype", "a number")
        if dtype not in _PASSED:
            return f"is {dtype}, which the delegate does not take"
        is_result = self._has_final_strides and tensor.op != "placeholder"
        if is_result and not is_in_plain_order(tensor.meta["val"]):
            return "is not contiguous, as the delegate takes its results to be"
        return None

    def calls_around(self, state: State) -> list[fx.Node] | None:
        """A delegate cannot both keep a value and hand it out, nor keep one that it never reads."""
        if state.after in self._capture.outputs.values() or not state.before.users:
            return None
        return [*state.before.users, state.after, *state.after.users]

    def other_groups(self) -> Iterator[tuple[list[fx.Node], str]]:
        """ExecuTorch copies a weight for its users in other segments, but not within lists."""
        for weight, (name, _) in self._capture.weights.items():
            users = [user for user in weight.users if user.op != "output"]
            direct = (weight in (*user.args, *user.kwargs.values()) for user in users)
            if len(users) > 1 and not all(direct):
                yield users, f"ExecuTorch cannot share {name} with a segment"
