"""A detector's pipeline: a network, and then suppression."""

from dataclasses import replace

from pippin.package.interface import Feature, Interface
from pippin.package.program import Block, Function, Model
from pippin.package.suppression import Suppression
from pippin.package.types import DType, Target


def interface_only(target: Target, interface: Interface) -> dict[str, Function]:
    """The functions of a model that has no program of its own."""
    return {"main": Function(target.opset, [], Block([], []), interface)}


def final_suppression(model: Model) -> Suppression | None:
    """The stage that gives a detector's results, if the model is one."""
    return final_suppression(model.stages[-1]) if model.stages else model.suppression


def with_thresholds(interface: Interface, suppression: Suppression | None) -> Interface:
    """Gives the thresholds their defaults. They may be left out, though not declared optional."""
    defaults = suppression.thresholds if suppression else {}
    inputs = [replace(x, default=defaults.get(x.name, x.default)) for x in interface.inputs]
    return replace(interface, inputs=inputs)


def add_suppression(model: Model, suppression: Suppression) -> None:
    """Makes the model a pipeline of its one function, which gives scores and boxes, and this."""
    network = replace(model, user_metadata=dict(model.user_metadata), attachments={})
    own = network.functions["main"].interface
    thresholds = [
        Feature(name, DType.FP64, kind="scalar", default=value, description=f"By default {value:g}")
        for name, value in suppression.thresholds.items()
    ]
    outputs = [
        Feature(name, DType.FP32, ranges=((0, -1), (width, width)), description=description)
        for name, width, description in (
            (suppression.kept_scores, len(suppression.labels), "For each object, by class"),
            (suppression.kept_boxes, 4, "Centre x and y, width and height, as parts of the image"),
        )
    ]
    # As in the pipelines that ship, the stage reads its thresholds without declaring them.
    stage = interface_only(model.target, Interface(list(own.outputs), outputs))
    model.stages = [network, Model(model.target, stage, suppression=suppression)]
    model.functions = interface_only(model.target, Interface([*own.inputs, *thresholds], outputs))


def before_suppression(model: Model) -> Model:
    """A detector that gives all its candidates, whose number and order do not vary."""
    if len(model.stages) < 2 or not (suppression := model.stages[-1].suppression):
        return model
    taken = model.stages[-1].functions["main"].interface.inputs
    outputs = [each for each in taken if each.name not in suppression.thresholds]
    interface = replace(model.functions["main"].interface, outputs=outputs)
    return replace(
        model, functions=interface_only(model.target, interface), stages=model.stages[:-1]
    )
