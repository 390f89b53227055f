"""One prediction on the portable runtime, beside PyTorch's eager float32.

Usage: python benchmarks/predict.py [--folder FOLDER]

The packages are written by coremltools' own converter, so Pippin's compiler has no part in the
figures. They are kept in FOLDER, if one is given. Prints one line of JSON for each model.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoModelForImageClassification

import pippin
from pippin.apple import coremltools

ROUNDS = 15


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


def subjects():
    resnet = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    yield "ResNet-50", resnet, torch.randn(1, 3, 224, 224)
    minilm = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    yield "MiniLM", minilm, torch.randint(1000, 20000, (1, 128), dtype=torch.int32)


def convert(module, example, path):
    coremltools.convert(
        torch.jit.trace(module, example, check_trace=False),
        inputs=[coremltools.TensorType("x", example.shape, example.numpy().dtype.type)],
        outputs=[coremltools.TensorType("y")],
        minimum_deployment_target=coremltools.target.iOS18,
        skip_model_load=True,
    ).save(str(path))


def median_milliseconds(*calls):
    """The calls take turns, so that a change in the machine's load falls on each alike."""
    times = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, taken in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            taken.append(time.perf_counter() - start)
    return [round(1000 * statistics.median(taken), 1) for taken in times]


@torch.no_grad()
def measure(name, module, example, folder):
    path = folder / f"{name}.mlpackage"
    if not path.exists():
        convert(module, example, path)
    model = pippin.load(path, backend="portable")
    inputs = {"x": example.numpy()}
    expected = module(example).numpy()
    error = np.linalg.norm(model.predict(inputs)["y"] - expected) / np.linalg.norm(expected)
    ours, eager = median_milliseconds(lambda: model.predict(inputs), lambda: module(example))
    return {
        "model": name,
        "portable_ms": ours,
        "eager_ms": eager,
        "ratio": round(ours / eager, 2),
        "relative_error": round(float(error), 5),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, help="where to keep the packages")
    folder = parser.parse_args().folder
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        for name, model, example in subjects():
            figures = measure(name, FirstOutput(model).eval(), example, folder or Path(scratch))
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
