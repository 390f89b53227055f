"""coremltools' protobuf classes, without the seconds that `import coremltools` takes.

Its `proto` folder uses only relative imports, so it loads alone under a private name. Protobuf
keeps one class per message type, so these are the classes that coremltools sees too.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any, TypeAlias

Message: TypeAlias = Any

_PRIVATE_NAME = "_pippin_coreml_proto"


def _load(module: str) -> Any:
    if _PRIVATE_NAME not in sys.modules:
        coremltools = find_spec("coremltools")
        if coremltools is None or coremltools.origin is None:
            raise ModuleNotFoundError("No module named 'coremltools'", name="coremltools")
        spec = ModuleSpec(_PRIVATE_NAME, loader=None, is_package=True)
        spec.submodule_search_locations = [str(Path(coremltools.origin).with_name("proto"))]
        sys.modules[_PRIVATE_NAME] = module_from_spec(spec)
    return import_module(f"{_PRIVATE_NAME}.{module}")


FeatureTypes_pb2 = _load("FeatureTypes_pb2")
MIL_pb2 = _load("MIL_pb2")
Model_pb2 = _load("Model_pb2")
