"""Where in the user's code a captured call was made."""

import functools
import re
from pathlib import Path

import torch
from torch import fx

from pippin.package.program import Origin

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))


def origin_of(node: fx.Node) -> Origin:
    modules = node.meta.get("nn_module_stack")
    module = next(reversed(modules.values()))[0] if modules else ""
    return Origin(module, _source(node.meta.get("stack_trace") or ""), node.name)


@functools.lru_cache(maxsize=1024)
def _source(stack_trace: str) -> str:
    """The innermost frame outside PyTorch, without its folder: packages get shipped."""
    for file, line in reversed(_FRAME.findall(stack_trace)):
        if not file.startswith(_LIBRARIES):
            return f"{Path(file).name}:{line}"
    return ""
