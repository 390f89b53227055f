"""How a lowering says no."""


class Unsupported(Exception):
    """This form of an op cannot be lowered. The interpreter adds which op, and where."""

    def __init__(self, reason: str, cure: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.cure = cure
