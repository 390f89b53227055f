"""Apple's own readers, as the judge of the packages that we write."""

import functools
import warnings
from pathlib import Path

import numpy as np

from pippin.apple import coremltools
from pippin.package import layout
from pippin.package.reader import read
from pippin.package.types import DType
from pippin.package.weights import MappedConstant


def read_back(path):
    """Load every function with coremltools, which repeats Apple's type inference.

    Also checks that Apple's manifest and blob readers find what ours do. Returns coremltools'
    program, or a list of them for a pipeline or a folder of parts.
    """
    if parts := layout.parts(Path(path)):
        return [read_back(part) for part in parts]
    assert coremltools.libmodelpackage.ModelPackage.isValid(str(path))
    spec_file = layout.Contents(Path(path)).specification()
    spec = coremltools.proto.Model_pb2.Model.FromString(spec_file.read_bytes())
    return _load(spec, read(path), spec_file.with_name("weights"))


def _load(spec, model, weights):
    if model.suppression:
        return coremltools.models.MLModel(spec, skip_model_load=True)
    if model.stages:
        pipeline = spec.pipeline if spec.HasField("pipeline") else spec.pipelineClassifier.pipeline
        pairs = zip(pipeline.models, model.stages, strict=True)
        return [_load(stage_spec, stage, weights) for stage_spec, stage in pairs]
    _compare_blobs(model, weights)
    from coremltools.converters.mil.frontend.milproto.load import load

    with warnings.catch_warnings(action="ignore"):
        return load(spec, spec.specificationVersion, str(weights))


def _compare_blobs(model, weights):
    blobs = {constant for constant in model.constants() if isinstance(constant, MappedConstant)}
    if not blobs:
        return
    from coremltools.libmilstoragepython import _BlobStorageReader

    open_reader = functools.cache(_BlobStorageReader)
    for blob in blobs:
        reader = open_reader(str(weights / blob._file.path.name))
        kind = "float" if blob.dtype is DType.FP32 else blob.dtype
        theirs = getattr(reader, f"read_{kind}_data")(blob.offset)
        assert np.asarray(theirs).tobytes() == blob.array().tobytes(), f"readers differ on {blob}"
