"""Reads from bytecode whether a test only raises, and whether a frame can catch what is raised."""

import dis
import functools
import re
from collections.abc import Hashable, Iterable
from types import CodeType, FrameType

from pippin.capture.origins import is_pytorch_or_pippin

_TURNS = re.compile("JUMP|RETURN|RAISE|YIELD")
_EXITS = "WITH_EXCEPT_START"
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD")


def passing_truth(frame: FrameType) -> bool | None:
    """If the frame stands at a test whose one side leads straight to `raise`, the other answer."""
    ahead = (step for step in dis.get_instructions(frame.f_code) if step.offset >= frame.f_lasti)
    jump = next(step for step in ahead if step.opname != "TO_BOOL")
    if not jump.opname.startswith("POP_JUMP"):
        return None
    end = next(step for step in ahead if _TURNS.search(step.opname))
    raises = end.opname == "RAISE_VARARGS" and end.offset < jump.argval
    return jump.opname.endswith("IF_TRUE") if raises else None


def catching_sites(
    frames: Iterable[tuple[FrameType, int]], by_with: bool = True
) -> tuple[Hashable, ...]:
    """The places in a stack that might go on after an exception."""
    sites = ((frame.f_code, frame.f_lasti) for frame, _ in frames)
    return tuple(site for site in sites if _may_catch(*site, by_with))


@functools.lru_cache(maxsize=4096)
def _may_catch(code: CodeType, offset: int, by_with: bool) -> bool:
    """Whether a handler of this instruction can reach a `return`. With `by_with`, a `with` can."""
    if not code.co_exceptiontable or is_pytorch_or_pippin(code.co_filename):
        return False
    bytecode = dis.Bytecode(code)
    steps = list(bytecode)
    index = {step.offset: at for at, step in enumerate(steps)}
    entries = bytecode.exception_entries  # type: ignore[attr-defined]

    def handlers(offset: int) -> list[int]:
        return [index[entry.target] for entry in entries if entry.start <= offset < entry.end]

    seen, pending = set(), handlers(offset)
    while pending:
        if (at := pending.pop()) in seen:
            continue
        seen.add(at)
        step = steps[at]
        if step.opname.startswith(("RETURN", "YIELD")):
            return True
        if step.opname in ("RERAISE", "RAISE_VARARGS") or (step.opname == _EXITS and not by_with):
            pending += handlers(step.offset)
            continue
        pending += [index[step.argval]] if step.opcode in dis.hasjrel else []
        pending += [] if step.opname.startswith(_ALWAYS_JUMPS) else [at + 1]
    return False
