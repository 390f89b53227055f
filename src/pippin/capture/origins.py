"""Where in the user's code a captured call was made."""

import functools
import itertools
import re
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import IntEnum
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import fx, nn

from pippin.errors import Refusal, RefusalCode
from pippin.package.program import Origin

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
# Scripting quotes a line as Python does, and tracing as `file(line)`.
_SCRIPT_LINE = re.compile(r'(?:^|File ")(/[^"(\n]+\.py)(?:", line |\()(\d+)', re.MULTILINE)
PYTORCH = f"{Path(torch.__file__).parent}/"
_PIPPIN = f"{Path(__file__).parents[1]}/"
_FRAMEWORK = (PYTORCH, _PIPPIN, "<string>", "<frozen", "<eval_with_key>", "<lambdifygenerated")
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())
_CALLS_MODULE = nn.Module._call_impl.__code__
_RUNS_NODE = fx.Interpreter.run_node.__code__


class Provenance(IntEnum):
    """Who wrote a file. Python, SymPy, PyTorch and Pippin are the framework."""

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


def is_pytorch_or_pippin(file: str) -> bool:
    return file.startswith((PYTORCH, _PIPPIN))


def call_model(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls the model, in a frame that marks where its part of the stack begins."""
    return function(*args, **kwargs)


def call_script_node(function: Callable[..., Any], node: Any, inputs: Any) -> Any:
    """Runs a node of TorchScript, in a frame from which its line can be read."""
    return function(node, inputs)


def model_frames(frames: Iterable[tuple[FrameType, int]]) -> Iterable[tuple[FrameType, int]]:
    """The frames inside `call_model`, innermost first."""
    return itertools.takewhile(lambda pair: pair[0].f_code is not call_model.__code__, frames)


def origin_of(node: fx.Node) -> Origin:
    """The module and line that made a node, whether Pippin or `torch.export` traced it."""
    if (place := node.meta.get("place")) is None:
        modules = node.meta.get("nn_module_stack")
        module = next(reversed(modules.values()))[0] if modules else ""
        place = _origin(module, _FRAME.findall(node.meta.get("stack_trace") or "")[::-1])
    return Origin(place.module, place.source, node.name, place.site)


def place_of(frames: Iterable[tuple[FrameType, int]], paths: Mapping[nn.Module, str]) -> Origin:
    """The module and line that a stack stands at. Frames come innermost first."""
    module, lines = None, []
    for frame, line in frames:
        code = frame.f_code
        if code is _CALLS_MODULE and module is None:
            module = paths.get(frame.f_locals["self"])
        elif code is _RUNS_NODE:
            return origin_of(frame.f_locals["n"])
        elif code is call_script_node.__code__:
            found = _SCRIPT_LINE.findall(frame.f_locals["node"].sourceRange())
            lines += [(file, int(number)) for file, number in found]
        elif provenance_of(code.co_filename):
            lines.append((code.co_filename, line))
    return _origin(module or "", lines)


def _origin(module: str, lines: Sequence[tuple[str, int | str]]) -> Origin:
    sites = (f"{file}:{line}" for file, line in lines if provenance_of(file))
    return Origin(module, source_among(lines), site=next(sites, ""))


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


def refusal_at(
    place: Origin, op: str, reason: str, cure: str, code: RefusalCode = "unsupported"
) -> Refusal:
    return Refusal(op, reason, place.source, place.module, cure, code=code, site=place.site)


def refusal_of(node: fx.Node, reason: str, cure: str, code: RefusalCode = "unsupported") -> Refusal:
    op = str(node.target).removesuffix(".default")
    return refusal_at(origin_of(node), op, reason, cure, code)
