"""Counts the non-constant ops emitted for each model of the zoo. Prints one line of JSON.

    python -m benchmarks.op_counts pippin|trace|export [NAME ...]

`trace` and `export` are coremltools' two routes. All convert at fixed shapes, in fp16, for iOS 18.
A model that does not convert counts as null.
"""

import json
import sys
import tempfile
from pathlib import Path

import pippin
from benchmarks.convert import with_coremltools
from tests.support.zoo import ZOO


def count(converter, name):
    model, inputs = ZOO[name].build()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.mlpackage"
        if converter == "pippin":
            return pippin.convert(model, kwargs=inputs, path=path).ops
        try:
            return with_coremltools(model, inputs, path, converter)
        except Exception:
            return None


if __name__ == "__main__":
    converter, *names = sys.argv[1:]
    print(json.dumps({name: count(converter, name) for name in names or ZOO}))
