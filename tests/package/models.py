"""Small models, written out by hand."""

import numpy as np

from pippin.package.constant import ArrayConstant
from pippin.package.interface import Feature, Interface
from pippin.package.layout import Contents
from pippin.package.program import Block, Function, Model, Operation, Variable
from pippin.package.reader import read_spec
from pippin.package.types import DType, StateType, Target, TensorType
from pippin.package.writer import write

SPEC = "Data/com.apple.CoreML/model.mlmodel"
WEIGHTS = "Data/com.apple.CoreML/weights/weight.bin"


def variable(name, shape, dtype=DType.FP32):
    return Variable(name, TensorType(dtype, shape))


def op(kind, output, blocks=(), **inputs):
    def operand(value):
        return value if hasattr(value, "type") else ArrayConstant(value)

    operands = {
        name: tuple(map(operand, value)) if isinstance(value, tuple) else (operand(value),)
        for name, value in inputs.items()
    }
    return Operation(kind, operands, [output] if output else [], list(blocks))


def function(inputs, operations, outputs, target=Target.IOS18):
    def features(operands):
        tensors = [getattr(each.type, "tensor", each.type) for each in operands]
        pairs = zip(operands, tensors, strict=True)
        return [Feature(each.name, tensor.dtype, tensor.shape) for each, tensor in pairs]

    states = [each for each in inputs if isinstance(each.type, StateType)]
    plain = [each for each in inputs if each not in states]
    interface = Interface(features(plain), features(outputs), features(states))
    return Function(target.opset, inputs, Block(operations, outputs), interface)


def holding(*constants, target=Target.IOS18):
    """A model that passes each constant through an op."""
    operations = [
        op("identity", Variable(f"y{index}", constant.type), x=constant)
        for index, constant in enumerate(constants)
    ]
    x, y = variable("x", (1,)), variable("y", (1,))
    return Model(target, {"main": function([x], [*operations, op("relu", y, x=x)], [y], target)})


def linear_function(weight, rows=1):
    x, y = variable("x", (rows, weight.shape[1])), variable("y", (rows, weight.shape[0]))
    return function([x], [op("linear", y, x=x, weight=weight)], [y])


def linear(fill=1.0):
    """A model whose weights, metadata and attachment all tell its `fill`."""
    weight = ArrayConstant(np.full((4, 8), fill, np.float32), name="layer.weight")
    functions = {"main": linear_function(weight)}
    return Model(Target.IOS18, functions, version=str(fill), attachments={"fill": b"%g" % fill})


def varied():
    """Two functions, with state, a branch, compressed weights and metadata."""
    half = DType.FP16
    data = ArrayConstant(np.arange(32).reshape(4, 8) % 16 - 8, DType.INT4)
    state = Variable("cache", StateType(TensorType(half, (1, 4))))
    x, weight = variable("x", (1, 8), half), variable("weight", (4, 8), half)
    product, old, total, kept, negated, y = (
        variable(name, (1, 4), half) for name in ("product", "old", "total", "kept", "negated", "y")
    )
    top, positive = variable("top", (), half), variable("positive", (), DType.BOOL)
    branches = [
        Block([op("mul", kept, x=total, y=np.float16(2))], [kept]),
        Block([op("mul", negated, x=total, y=np.float16(2))], [negated]),
    ]
    operations = [
        op("constexpr_blockwise_shift_scale", weight, data=data, scale=np.ones((4, 1), np.float16)),
        op("linear", product, x=x, weight=weight),
        op("read_state", old, input=state),
        op("add", total, x=old, y=product),
        op("write_state", None, input=state, data=total),
        op("reduce_max", top, x=total, axes=np.int32([0, 1]), keep_dims=False),
        op("greater", positive, x=top, y=np.float16(0)),
        op("cond", y, branches, pred=positive),
    ]
    functions = {
        "step": function([x, state], operations, [y]),
        "batch": linear_function(ArrayConstant(np.eye(4, 8, dtype=np.float32), name="eye"), 16),
    }
    return Model(
        Target.IOS18,
        functions,
        default_function="step",
        author="Zoë",
        user_metadata={"pippin": '{"format":1,"loading":{"compute_units":"cpu_only"}}'},
        attachments={"tokenizer/tokenizer.json": b"{}"},
    )


def written(model, folder, name="model.mlpackage"):
    write(model, folder / name)
    return folder / name


def edit_spec(package, edit):
    spec = read_spec(package)
    edit(spec)
    Contents(package).specification().write_bytes(spec.SerializeToString())


def body(spec, name="main"):
    (block,) = spec.mlProgram.functions[name].block_specializations.values()
    return block


def files(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }
