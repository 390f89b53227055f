"""Reads a .pt2 file. PyTorch unpickles parts of one, which can run code, so those are vetted."""

import io
import json
import zipfile
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path, PurePosixPath

import torch
from torch.export import ExportedProgram

from pippin.errors import PippinError
from pippin.quiet import quietly

_CURE = (
    "Save one with torch.export.save(torch.export.export(model, args), 'model.pt2'). For a"
    " transformers checkpoint, give its folder."
)
QUANTIZED_OPS = {
    "quantized_decomposed": "torch.ao.quantization.quantize_fx",
    "torchao": "torchao.quantization",
    "quant": "torchao.prototype.quantization.codebook_coreml",
}
"""By namespace, the module that must be imported for its ops to be defined."""
_OLD_PICKLES = ("serialized_state_dict", "serialized_constants")


def load_exported(path: Path, allow_pickle: bool) -> ExportedProgram:
    if not path.is_file():
        raise PippinError(f"{path} does not exist.")
    if not zipfile.is_zipfile(path):
        raise PippinError(f"{path} is not an exported program, or is cut short. {_CURE}")
    try:
        with quietly(), path.open("rb") as file:
            if not allow_pickle and (part := next(_parts_with_code(zipfile.ZipFile(path)), None)):
                raise PippinError(
                    f"{path} holds more than tensors ({part}), and loading that can run code. If"
                    " you trust it, pass allow_pickle=True (--allow-pickle)."
                )
            _define_its_ops(zipfile.ZipFile(path))
            return torch.export.load(file)
    except PippinError:
        raise
    except Exception as error:  # PyTorch raises many types over a bad file.
        raise PippinError(f"PyTorch cannot read {path} as an exported program. {_CURE}") from error


def _define_its_ops(archive: zipfile.ZipFile) -> None:
    graphs = [archive.read(name) for name in archive.namelist() if name.endswith("model.json")]
    for namespace, module in QUANTIZED_OPS.items():
        if any(f"torch.ops.{namespace}.".encode() in graph for graph in graphs):
            if find_spec(library := module.partition(".")[0]) is None:
                raise PippinError(f"The program uses ops of {library}: pip install {library}")
            import_module(module)


def _parts_with_code(archive: zipfile.ZipFile) -> Iterator[str]:
    for name in archive.namelist():
        path = PurePosixPath(name)
        if "aotinductor" in path.parts:
            yield name
        elif path.suffix == ".pt" or path.stem in _OLD_PICKLES:
            yield from _unless_plain(archive, name)
        elif name.endswith(("_weights_config.json", "_constants_config.json")):
            for payload in json.loads(archive.read(name))["config"].values():
                part = str(path.parent / payload["path_name"])
                if not payload["path_name"].startswith(("weight_", "tensor_")):
                    yield part
                elif payload["use_pickle"]:
                    yield from _unless_plain(archive, part)


def _unless_plain(archive: zipfile.ZipFile, name: str) -> Iterator[str]:
    try:
        if content := archive.read(name):
            torch.load(io.BytesIO(content), map_location="meta", weights_only=True)
    except Exception:  # Whatever the safe reader rejects, PyTorch hands to the unsafe one.
        yield name
