"""Programs for the runtime's tests, made without Pippin's compiler."""

import warnings

import numpy as np
import torch

from pippin.apple import coremltools
from pippin.package.types import Target
from pippin.runtime import from_model
from tests.support.sketch import Sketch

mb = coremltools.converters.mil.Builder
types = coremltools.converters.mil.mil.types


def run_op(op_type, result, target=Target.IOS18, **parameters):
    """The result of one op on constants, as a tensor. `result` is its declared type."""
    sketch = Sketch(target)
    given = {name: _numpy(value) for name, value in parameters.items()}
    output = getattr(sketch, op_type)(result, **given)
    return from_model(sketch.returning(output)).run({})[output.name]


def _numpy(value):
    if isinstance(value, float):
        return np.float32(value)
    return value.numpy() if isinstance(value, torch.Tensor) else value


def any_size(rank, dtype="fp32"):
    return f"{dtype}[{', '.join('?' * rank)}]"


def apple_model(source, target="iOS18", **options):
    """What coremltools' own converter makes of a MIL program or a traced module."""
    with warnings.catch_warnings(action="ignore"):
        return coremltools.convert(
            source,
            minimum_deployment_target=coremltools.target[target],
            skip_model_load=True,
            **options,
        )


def apple_package(folder, body, *shapes, target="iOS18", **options):
    """An fp32 package of a function written with Apple's builder."""
    specs = [mb.TensorSpec(shape) if isinstance(shape, tuple) else shape for shape in shapes]
    program = mb.program(specs, opset_version=coremltools.target[target])(body)
    if "outputs" in options:
        program.functions["main"].set_output_types(options.pop("outputs"))
    model = apple_model(program, target, compute_precision=coremltools.precision.FLOAT32, **options)
    path = folder / f"{body.__name__}.mlpackage"
    model.save(str(path))
    return path
