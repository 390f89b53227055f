"""Makes a function a Core ML classifier, which Vision can run and read labels from."""

from collections import Counter
from collections.abc import Mapping
from numbers import Integral

import numpy as np

from pippin.conversion.edits import Chain
from pippin.errors import PippinError
from pippin.lowering.bounds import Bounds
from pippin.options import Labels
from pippin.package.constant import ArrayConstant
from pippin.package.flow import Flow
from pippin.package.interface import Feature
from pippin.package.program import Function, Operation, Variable
from pippin.package.types import DictType, DType, TensorType


def add_classifier(function: Function, labels: Labels, *, needs_softmax: bool) -> None:
    """Adds the outputs `classLabel` and `classLabel_probs`. The first output stays as it is."""
    scores, classes = function.block.outputs[0], class_names(labels)
    assert isinstance(scores, Variable)
    if scores.tensor.size != classes.size or not scores.tensor.dtype.is_float:
        raise PippinError(
            f"There are {classes.size} labels, and {scores.name} is {scores.tensor}. A classifier's"
            " first output must hold one score for each label, for a batch of one."
        )
    chain = Chain(function, scores)
    if needs_softmax:
        chain.apply("softmax", axis=np.int32(scores.tensor.shape.index(classes.size)))
    chain.cast(DType.FP32)

    key = TensorType(classes.dtype, ())
    label = Variable(chain.names.claim("classLabel"), key)
    probabilities = Variable(
        chain.names.claim("classLabel_probs"), DictType(key, TensorType(DType.FP64, ()))
    )
    classify = Operation(
        "classify", {"probabilities": (chain.last,), "classes": (classes,)}, [label, probabilities]
    )
    function.block.operations += [*chain.operations, classify]
    function.block.outputs[:0] = classify.outputs
    interface = function.interface
    interface.outputs[:0] = [
        Feature(label.name, classes.dtype, kind="scalar"),
        Feature(probabilities.name, classes.dtype, kind="dictionary"),
    ]
    interface.predicted_label, interface.predicted_probabilities = label.name, probabilities.name


def class_names(labels: Labels) -> ArrayConstant:
    if isinstance(labels, Mapping):
        by_number = {str(number): label for number, label in labels.items()}
        if by_number.keys() != set(map(str, range(len(labels)))):
            raise PippinError(f"A dict of labels must have the keys 0 to {len(labels) - 1}.")
        labels = [by_number[str(number)] for number in range(len(labels))]
    if (
        len(labels)
        and all(isinstance(label, Integral) for label in labels)
        and len(set(labels)) == len(labels)
    ):
        return ArrayConstant(labels, DType.INT64)
    if isinstance(labels, str) or not all(isinstance(label, str) for label in labels):
        raise PippinError("labels must be a list of strings, or of distinct integers.")
    # The labels are keys of a dictionary, and ImageNet itself has two called "crane".
    seen: Counter[object] = Counter()
    distinct = []
    for label in labels:
        seen[label] += 1
        distinct.append(f"{label} ({seen[label]})" if seen[label] > 1 else str(label))
    return ArrayConstant(distinct, DType.STRING)


def is_bounded_as_probabilities(function: Function) -> bool:
    """Whether the first output is from 0 to 1 for every input."""
    low, high, _ = Bounds(function, Flow(function.block), {})[function.block.outputs[0]]
    # Weights that sum to one may not quite do so once rounded.
    return low >= 0 and high <= 1.01
