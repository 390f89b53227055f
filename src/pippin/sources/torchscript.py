"""Reads a file of `torch.jit.save`. Loading runs the TorchScript in it, so that is vetted."""

import re
import zipfile
from pathlib import Path

import torch
from torch import nn

from pippin.errors import PippinError

# TorchScript reaches files only through these, and other code only through a library's ops.
_REACHES_OUT = re.compile(
    r"\b(save|from_file)\b|\bops\W+(?!(prim|aten|quantized|torchvision)\b)\w+"
)


def is_torchscript(path: Path) -> bool:
    return has_record(path, "constants.pkl")


def has_record(path: Path, record: str) -> bool:
    """Whether it is one of PyTorch's archives, with a file of this name."""
    try:
        with zipfile.ZipFile(path) as archive:
            return record in (name.partition("/")[2] for name in archive.namelist())
    except (OSError, zipfile.BadZipFile):
        return False


def load_torchscript(path: Path, allow_pickle: bool) -> nn.Module:
    if not hasattr(torch.jit, "load"):
        raise PippinError(
            f"{path} is TorchScript, which PyTorch {torch.__version__} cannot read. Install"
            ' "torch<2.15", or convert the model from its source.'
        )
    try:
        if not allow_pickle and (call := _first_call_out(path)):
            raise PippinError(
                f"{path} has code that does more than compute ({call}), and loading can run it. If"
                " you trust it, pass allow_pickle=True (--allow-pickle)."
            )
        return torch.jit.load(path, map_location="cpu").eval()
    except (RuntimeError, zipfile.BadZipFile) as error:
        reason = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise PippinError(
            f"PyTorch cannot read {path} as TorchScript ({reason}). Save it again with"
            " torch.jit.save; if it has a library's ops, import that library first."
        ) from error


def _first_call_out(path: Path) -> str | None:
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            code = archive.read(name).decode(errors="replace") if name.endswith(".py") else ""
            if found := _REACHES_OUT.search(code):
                return found.group()
    return None
