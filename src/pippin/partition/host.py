"""What runs the calls that Core ML does not."""

from collections.abc import Iterable

from torch import fx

from pippin.capture.program import State


class Host:
    """What runs the gaps: by default a package's plan. ExecuTorch overrides what is stricter."""

    takes_graph_as_is = False
    """If not, unused calls are dropped, and each step works out the constants that it needs."""

    def can_run(self, call: fx.Node) -> bool:
        return True

    def why_not_passed(self, tensor: fx.Node) -> str | None:
        """What keeps this host from handing over a tensor that Core ML itself would take."""
        return None

    def calls_around(self, state: State) -> list[fx.Node] | None:
        """The calls that must share a segment for it to hold a state. None if none may."""
        return [*state.before.users, state.after]

    def other_groups(self) -> Iterable[tuple[list[fx.Node], str]]:
        """Further calls that cannot be parted, each with the reason."""
        return ()
