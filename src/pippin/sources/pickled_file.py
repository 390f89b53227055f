"""Reads a whole module that `torch.save` pickled, as an Ultralytics checkpoint holds one."""

from pathlib import Path

import torch
from torch import nn

from pippin.errors import PippinError
from pippin.sources.torchscript import has_record, is_torchscript

_BUILD = "Write a function that builds the model and loads them, and convert that: net.py:build."


def is_pickled(path: Path) -> bool:
    """Whether it is of `torch.save`, and not TorchScript or an exported program."""
    return has_record(path, "data.pkl") and not is_torchscript(path)


def load_pickled(path: Path, allow_pickle: bool) -> nn.Module:
    try:
        if not allow_pickle and (
            code := torch.serialization.get_unsafe_globals_in_checkpoint(path)
        ):
            raise PippinError(
                f"{path} holds more than tensors ({max(code)}), and loading that can run code. If"
                " you trust it, pass allow_pickle=True (--allow-pickle)."
            )
        found = torch.load(path, map_location="cpu", weights_only=not allow_pickle)
    except PippinError:
        raise
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        cure = "pip install ultralytics" if package == "ultralytics" else "put it on PYTHONPATH"
        raise PippinError(f"{path} needs the module {error.name}: {cure}.") from None
    except Exception as error:  # PyTorch raises many types over a bad file.
        reason = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise PippinError(f"PyTorch cannot read {path} ({reason}).") from error
    # While training is unfinished, the average of the weights is the better model.
    held = [found.get("ema"), found.get("model")] if isinstance(found, dict) else [found]
    for module in held:
        if isinstance(module, nn.Module):
            return module.float().eval()
    raise PippinError(f"{path} holds only weights, and no model. {_BUILD}")
