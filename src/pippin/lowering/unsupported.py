"""How a lowering says no."""

from pippin.errors import RefusalCode


class Unsupported(Exception):
    """This form of an op cannot be lowered. The interpreter adds which op, and where."""

    def __init__(self, reason: str, cure: str = "", code: RefusalCode = "unsupported") -> None:
        super().__init__(reason)
        self.reason = reason
        self.cure = cure
        self.code = code
