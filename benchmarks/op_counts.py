"""Counts the non-constant ops that Pippin and coremltools emit for each model of the zoo.

    python -m benchmarks.op_counts coremltools [NAME ...]
    python -m benchmarks.op_counts pippin [NAME ...]

Both convert at fixed shapes, in fp16, for iOS 18. Each prints one JSON object; null is a failure.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from torch import nn

import pippin
from pippin.apple import coremltools
from pippin.package.reader import read
from tests.support.zoo import ZOO, tensors


class Flat(nn.Module):
    """coremltools takes only tensors by position, and returns only tuples."""

    def __init__(self, model, inputs):
        super().__init__()
        self.model = model
        self.names = [name for name, item in inputs.items() if isinstance(item, torch.Tensor)]
        self.options = {name: item for name, item in inputs.items() if name not in self.names}

    def forward(self, *arguments):
        given = dict(zip(self.names, arguments, strict=True))
        return tuple(tensors(self.model(**given, **self.options)))


def with_coremltools(model, inputs, path):
    flat = Flat(model, inputs).eval()
    exported = torch.export.export(flat, tuple(inputs[name] for name in flat.names))
    coremltools.convert(
        exported.run_decompositions({}),
        minimum_deployment_target=coremltools.target.iOS18,
        compute_precision=coremltools.precision.FLOAT16,
        skip_model_load=True,
    ).save(str(path))


def with_pippin(model, inputs, path):
    pippin.convert(model, (), inputs, path=path, precision="float16", verify=False)


CONVERTERS = {"coremltools": with_coremltools, "pippin": with_pippin}


def count(converter, name):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.mlpackage"
        try:
            converter(*ZOO[name].build(), path)
        except Exception:
            return None
        return len(list(read(path).functions["main"].block.walk()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("converter", choices=CONVERTERS)
    parser.add_argument("names", nargs="*", default=list(ZOO))
    options = parser.parse_args()
    print(json.dumps({name: count(CONVERTERS[options.converter], name) for name in options.names}))
