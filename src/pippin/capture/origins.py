"""Where in the user's code a captured call was made."""

import functools
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from enum import IntEnum
from pathlib import Path
from types import FrameType

import torch
from torch import fx, nn

from pippin.errors import Refusal
from pippin.package.program import Origin

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_FRAMEWORK = (
    *(f"{folder}/" for folder in (Path(torch.__file__).parent, Path(__file__).parents[1])),
    *("<string>", "<frozen", "<eval_with_key>", "<lambdifygenerated"),
)
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())
_CALLS_MODULE = nn.Module._call_impl.__code__
_RUNS_NODE = fx.Interpreter.run_node.__code__


class Provenance(IntEnum):
    FRAMEWORK = 0
    LIBRARY = 1
    USER = 2


@functools.cache
def provenance_of(file: str) -> Provenance:
    if file.startswith(_FRAMEWORK) or "/sympy/" in file:
        return Provenance.FRAMEWORK
    if file.startswith(_INSTALLED):
        return Provenance.LIBRARY
    return (
        Provenance.FRAMEWORK if file.startswith(sysconfig.get_path("stdlib")) else Provenance.USER
    )


def origin_of(node: fx.Node) -> Origin:
    """Also for a node that `torch.export` made."""
    if (place := node.meta.get("place")) is None:
        modules = node.meta.get("nn_module_stack")
        module = next(reversed(modules.values()))[0] if modules else ""
        lines = _FRAME.findall(node.meta.get("stack_trace") or "")
        return Origin(module, source_among(reversed(lines)), node.name)
    return Origin(place.module, place.source, node.name)


def place_of(frames: Iterable[tuple[FrameType, int]], paths: Mapping[nn.Module, str]) -> Origin:
    """The module and line that a stack stands at. Frames come innermost first."""
    module, lines = None, []
    for frame, line in frames:
        code = frame.f_code
        if code is _CALLS_MODULE and module is None:
            module = paths.get(frame.f_locals["self"])
        elif code is _RUNS_NODE:
            return origin_of(frame.f_locals["n"])
        elif provenance_of(code.co_filename):
            lines.append((code.co_filename, line))
    return Origin(module or "", source_among(lines))


def calling_frame() -> FrameType:
    """The innermost frame that is neither PyTorch's nor Pippin's, or else the outermost."""
    frame = sys._getframe()
    while frame.f_back and not provenance_of(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def source_among(lines: Iterable[tuple[str, int | str]]) -> str:
    """The first of the user's own lines, or else of a library's, without its folder."""
    best, source = Provenance.FRAMEWORK, ""
    for file, line in lines:
        if (provenance := provenance_of(file)) > best:
            best, source = provenance, f"{file.rpartition('/')[2]}:{line}"
    return source


def refusal_at(place: Origin, op: str, reason: str, cure: str) -> Refusal:
    return Refusal(op, reason, place.source, place.module, cure)


def refusal_of(node: fx.Node, reason: str, cure: str) -> Refusal:
    return refusal_at(origin_of(node), str(node.target).removesuffix(".default"), reason, cure)
