"""One prediction on the portable runtime, beside PyTorch's eager float32.

    python -m benchmarks.predict [--folder FOLDER]

The packages are written by coremltools' own converter, so Pippin's compiler has no part in the
figures. They are kept in FOLDER, if one is given. Prints one line of JSON for each model.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers

import pippin
from benchmarks.convert import EXAMPLES, with_coremltools

SOURCES = {"ResNet-50": "microsoft/resnet-50", "MiniLM": "sentence-transformers/all-MiniLM-L6-v2"}
ROUNDS = 15


def median_seconds(calls, rounds):
    """The calls take turns, so that a change in the machine's load falls on each alike."""
    times = [[] for _ in calls]
    for _ in range(rounds):
        for call, taken in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken) for taken in times]


@torch.no_grad()
def measure(name, source, folder):
    (architecture,) = transformers.AutoConfig.from_pretrained(source).architectures
    module = getattr(transformers, architecture).from_pretrained(source)
    inputs, path = EXAMPLES[source], folder / f"{name}.mlpackage"
    if not path.exists():
        with_coremltools(module, inputs, path, "trace")
    model = pippin.load(path, backend="portable")
    features = model.inputs(*inputs.values())
    got, expected = next(iter(model.run(features).values())), module(**inputs)[0]
    ours, eager = median_seconds(
        [lambda: model.predict(features), lambda: module(**inputs)], ROUNDS
    )
    return {
        "model": name,
        "portable_ms": round(1000 * ours, 1),
        "eager_ms": round(1000 * eager, 1),
        "ratio": round(ours / eager, 2),
        "relative_error": round(float((got - expected).norm() / expected.norm()), 5),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, help="where to keep the packages")
    folder = parser.parse_args().folder
    with tempfile.TemporaryDirectory() as scratch:
        for name, source in SOURCES.items():
            print(json.dumps(measure(name, source, folder or Path(scratch))), flush=True)


if __name__ == "__main__":
    main()
