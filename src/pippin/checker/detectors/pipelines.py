"""Pipelines, and the suppression stage that ends a detector's."""

from collections.abc import Iterator

from pippin.checker.detectors.registry import in_model
from pippin.checker.rules import Hit, Hits
from pippin.package.interface import Feature, Interface
from pippin.package.program import Model
from pippin.package.suppression import CLASS_MULTIPLE, Suppression
from pippin.package.types import DType


def _nested(model: Model) -> Iterator[Model]:
    yield model
    for stage in model.stages:
        yield from _nested(stage)


def _interface(model: Model) -> Interface:
    function = model.functions.get(model.default_function)
    return function.interface if function else Interface()


def _suppressions(model: Model) -> Iterator[tuple[Suppression, Interface]]:
    return ((each.suppression, _interface(each)) for each in _nested(model) if each.suppression)


@in_model("F-PIPELINE")
def connections(model: Model) -> Hits:
    for pipeline in (each for each in _nested(model) if each.stages):
        known = {each.name: each for each in _interface(pipeline).inputs}
        for number, stage in enumerate(map(_interface, pipeline.stages), 1):
            yield from _unmet(f"stage {number} takes", stage.inputs, known)
            known |= {each.name: each for each in stage.outputs}
        yield from _unmet("the pipeline gives", _interface(pipeline).outputs, known)


def _unmet(who: str, wanted: list[Feature], known: dict[str, Feature]) -> Hits:
    for feature in wanted:
        if (given := known.get(feature.name)) is None:
            yield Hit(f"{who} `{feature.name}`, which nothing before gives")
        elif not _is_equivalent(feature, given):
            yield Hit(f"{who} `{feature.name}` in another type or shape than it has")


def _is_equivalent(a: Feature, b: Feature) -> bool:
    ranks = {len(x.ranges or (x.enumerated or [x.shape])[0]) for x in (a, b)}
    is_flexible = any(x.ranges or x.enumerated for x in (a, b))
    is_alike = (a.kind, a.dtype, a.color) == (b.kind, b.dtype, b.color)
    return is_alike and len(ranks) == 1 and (is_flexible or a.shape == b.shape)


@in_model("F-NMS")
def suppression_stages(model: Model) -> Hits:
    for stage, interface in _suppressions(model):
        inputs, outputs = ({x.name: x for x in xs} for xs in (interface.inputs, interface.outputs))
        taken, given = {stage.scores, stage.boxes}, {stage.kept_scores, stage.kept_boxes}
        if not (0 <= stage.iou_threshold <= 1 and stage.confidence_threshold >= 0):
            yield Hit(f"its thresholds are {stage.iou_threshold} and {stage.confidence_threshold}")
        for name in inputs.keys() & stage.thresholds.keys():
            found = inputs[name]
            if (found.kind, found.dtype, found.optional) != ("scalar", DType.FP64, False):
                yield Hit(f"the stage's input `{name}` is not a plain double")
        if wrong := (inputs.keys() - stage.thresholds.keys()) ^ taken | outputs.keys() ^ given:
            yield Hit(f"the stage and its description disagree about `{min(wrong)}`")
            continue
        arrays = [*map(inputs.__getitem__, taken), *outputs.values()]
        dtypes = {each.dtype for each in arrays}
        if dtypes not in ({DType.FP32}, {DType.FP64}):
            yield Hit(f"its arrays are {' and '.join(sorted(map(str, dtypes)))}")
        yield from _output_shapes(outputs[stage.kept_scores], len(stage.labels))


def _output_shapes(scores: Feature, labels: int) -> Hits:
    ranges = scores.ranges or [(size, size) for size in scores.shape]
    if scores.enumerated or (scores.ranges and scores.shape) or len(ranges) not in (0, 2):
        yield Hit(f"`{scores.name}` needs two axes, as either a shape or ranges")
    elif ranges and labels and (labels < ranges[1][0] or 0 <= ranges[1][1] < labels):
        yield Hit(f"there are {labels} labels for the {ranges[1][0]} columns of `{scores.name}`")


@in_model("W-NMS-CLASSES")
def class_counts(model: Model) -> Hits:
    for stage, interface in _suppressions(model):
        shape = next((each.shape for each in interface.inputs if each.name == stage.scores), ())
        if model.stages and shape and shape[-1] % CLASS_MULTIPLE:
            yield Hit(f"the suppression stage takes {shape[-1]} classes")
