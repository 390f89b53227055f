"""Each rule has a package that trips it, and a near twin that does not."""

from dataclasses import replace

import numpy as np
import pytest

from pippin.checker import check, check_model
from pippin.checker.detectors import in_file, in_function, in_model
from pippin.checker.rules import RULES, SCOPES
from pippin.package import layout
from pippin.package.pipelines import add_suppression
from pippin.package.program import Model
from pippin.package.reader import read_spec
from pippin.package.suppression import Suppression
from pippin.package.types import Target
from pippin.package.writer import write
from tests.support.sketch import Sketch, zeros

V, M, CACHE = "fp16[4]", "fp16[4,4]", "fp16[1,1,4,32]"
HEADS = "fp16[1,2,4,8]"
SHORT, LONG = (16,), (32,)


def relu(s, x):
    return s.relu(x if isinstance(x, str) else str(x.tensor), x=x)


def cast(s, x, result):
    return s.cast(result, x=x, dtype=result.partition("[")[0])


def ranged(s, lower=1, upper=8):
    return relu(s, s.input("fp16[?]", ranges=((lower, upper),)))


def listed(s, *shapes, default=None):
    return relu(s, s.input("fp16[?]", shape=default or shapes[0], enumerated=shapes))


def read(s, of=CACHE, **described):
    return s.read_state(of, input=s.state(of, **described))


def written(s, make, of=CACHE):
    """Writes `make(what the state holds)` to a state. Gives that value, and what is read back."""
    state = s.state(of)
    data = make(s.read_state(of, input=state))
    s.write_state(input=state, data=data)
    return data, s.read_state(of, input=state)


def update(s, x, new, begin, end):
    return s.slice_update(str(x.tensor), x=x, update=new, begin=begin, end=end)


def shift(s, x):
    kept = s.slice_by_size("fp16[1,1,3,32]", x=x, begin=[0, 0, 1, 0], size=[1, 1, 3, 32])
    return s.concat(CACHE, values=(kept, "fp16[1,1,1,32]"), axis=2)


def attend(s, of=HEADS, **given):
    return s.scaled_dot_product_attention(of, **{"query": of, "key": of, "value": of} | given)


def masked(s, mask):
    return s.softmax(M, x=s.add(M, x=M, y=mask))


def biased_attention(s, of):
    weights = s.softmax(of, x=s.add(of, x=s.matmul(of, x=of, y=of), y=of))
    return s.matmul(of, x=weights, y=of)


def conv(s, of="fp16[1,4,8]", weight="fp16[4,4,1]", **given):
    return s.conv(of, x=of, weight=zeros(weight), **given)


def spread(s, size, **given):
    weight = zeros("fp16[1,1,3]")
    return s.conv_transpose(f"fp16[1,1,{size}]", x="fp16[1,1,4]", weight=weight, **given)


def linear(s, x, weight="fp16[4,4]", result=M):
    weight = zeros(weight) if isinstance(weight, str) else weight
    return s.linear(result, x=x, weight=weight, bias=zeros(f"fp16[{weight.type.shape[0]}]"))


def quantized(s, of="4,4", scale=((1.0,),)):
    scale = np.array(scale, np.float16)
    return s.constexpr_blockwise_shift_scale(f"fp16[{of}]", data=zeros(f"int8[{of}]"), scale=scale)


def palettized(s, tables=1):
    lut = zeros(f"fp16[{tables},1,16,1]")
    return s.constexpr_lut_to_dense("fp16[16,4]", indices=zeros("uint4[16,4]"), lut=lut)


def pooled(s, axes):
    of, ranges = "fp16[1,?,4]", ((1, 1), (1, 8), (4, 4))
    states = linear(s, s.input(of, ranges=ranges), result=of)
    return s.reduce_sum("fp16[1,?]", x=s.mul(of, x=states, y="fp16[1,?,1]"), axes=axes)


def look_up(s, rows):
    ids = cast(s, cast(s, "int32[4]", "uint16[4]"), "int32[4]")
    wrapped = s.add("int32[4]", x=ids, y=rows)
    indices = s.select("int32[4]", cond=s.greater_equal("bool[4]", x=ids, y=0), a=ids, b=wrapped)
    return s.gather("fp16[4,1]", x=zeros(f"fp16[{rows},1]"), indices=indices)


def shifted(s):
    x = s.input(V)
    return s.sub(V, x=x, y=s.reduce_max("fp16[1]", x=x, keep_dims=True))


def is_nan(s, twice):
    x = s.input(V)
    return cast(s, s.not_equal("bool[4]", x=x, y=x if twice else V), V)


def twice(s, output, **fields):
    model = s.returning(output)
    return replace(model, functions={"main": s.function, "other": s.function}, **fields)


def with_opset(s, opset):
    s.function.opset = opset
    return relu(s, V)


def in_ios17(make):
    s = Sketch(Target.IOS17)
    return s.returning(*make(s))


def counted(s, step):
    return s.range_1d("fp32[?]", start=np.float32(0), end=np.float32(1), step=np.float32(step))


def planned(s, section):
    metadata = {"pippin": f'{{"format": 1, "{section}": {{}}}}'}
    return replace(s.returning(relu(s, V)), user_metadata=metadata)


def detector(s, classes=80, dtype="fp32", **stage):
    scores, boxes = relu(s, f"{dtype}[6,{classes}]"), relu(s, f"{dtype}[6,4]")
    model = s.returning(scores, boxes)
    names = scores.name, boxes.name, "confidence", "coordinates", "iou", ""
    suppression = Suppression(*names, 0.5, 0.25, True, tuple(range(classes)))
    add_suppression(model, suppression)
    model.stages[1].suppression = replace(suppression, **stage)
    return model


def miswired(s, shape):
    model = detector(s)
    taken = model.stages[1].functions["main"].interface.inputs
    taken[1] = replace(taken[1], shape=shape)
    return model


# Rule, level, the value that trips it, the value that does not, and the program for a value.
# fmt: off
CASES = [
    ("F-DESC", "error", (5,), (4,), lambda s, v: relu(s, s.input(V, shape=v))),
    ("F-DESC", "error", {"name": "y"}, {}, lambda s, v: s.returning(relu(s, V), **v)),
    ("F-DESC", "warning", 8, 4, lambda s, v: relu(s, s.input(V, ranges=((4, v),)))),
    ("F-PIPELINE", "error", (1, 6, 4), (6, 4), miswired),
    ("F-NMS", "error", "fp16", "fp32", lambda s, v: detector(s, dtype=v)),
    ("F-NMS", "error", 1.5, 1.0, lambda s, v: detector(s, iou_threshold=v)),
    ("F-NMS", "error", {"boxes": "other"}, {}, lambda s, v: detector(s, **v)),
    ("F-NMS", "error", ("cat",), (), lambda s, v: detector(s, labels=v)),
    ("W-NMS-CLASSES", "warning", 91, 160, detector),
    ("F-PARTIAL", "warning", "plan", "other", planned),
    ("H-OPSET", "error", "CoreML9", "CoreML8", with_opset),
    ("H-OPSET", "error", "ios18", "CoreML8", with_opset),
    ("H-OPSET", "error", "mish", "relu", lambda s, v: getattr(s, v)(V, x=V)),
    ("H-OPSET", "error", attend, conv, lambda s, v: in_ios17(lambda s: [v(s)])),
    ("H-PARAM", "error", None, [1], lambda s, v: conv(s, strides=v)),
    ("H-PARAM", "error", None, False,
     lambda s, v: s.gather(V, x=V, indices="int32[4]", validate_indices=v)),
    ("H-PARAM", "error", None, V, lambda s, v: s.add(V, x=V, y=v)),
    ("H-PARAM", "error", 1, None, lambda s, v: s.relu(V, x=V, axis=v)),
    ("H-PARAM", "warning", None, 0, lambda s, v: s.softmax(V, x=V, axis=v)),
    ("H-RANK", "error", [1] * 5, [1] * 4,
     lambda s, v: s.reshape(f"fp16{[*v, 4]}", x=V, shape=[*v, 4])),
    ("H-DTYPE", "error", "bool[4]", V, lambda s, v: cast(s, v, "fp32[4]")),
    ("H-DTYPE", "error", "int64[4]", "int16[4]", lambda s, v: cast(s, cast(s, V, v), V)),
    ("H-DTYPE", "error", "fp32[4]", V, lambda s, v: s.add(V, x=V, y=v)),
    ("H-RANK0", "error", "fp16[]", "fp16[1]", relu),
    ("H-CONST", "error", "int32[1]", [0], lambda s, v: s.transpose(V, x=V, perm=v)),
    ("H-NAME", "error", "a.b", "a@b", lambda s, v: relu(s, s.input(V, v))),
    ("H-NAME", "error", "tensor", "tensors", lambda s, v: relu(s, s.input(V, v))),
    ("H-NAME", "error", "relu0", "x", lambda s, v: relu(s, s.input(V, v))),
    ("H-NOOUT", "error", 0, 1, lambda s, v: [relu(s, V)][:v]),
    ("H-NOOUT", "error", True, False, lambda s, v: s.returning(relu(s, V), optional=v)),
    ("H-UNUSED", "warning", 2, 1, lambda s, v: relu(s, [s.input(V) for _ in range(v)][-1])),
    ("H-CEXPR-OUT", "error", 0, 1, lambda s, v: [w := quantized(s), s.add(M, x=M, y=w)][v]),
    ("H-CEXPR-1D", "error", ("4", [1]), ("4,4", [[1]]),
     lambda s, v: s.add(M, x=M, y=quantized(s, *v))),
    ("H-EMPTY", "error", 0, 1,
     lambda s, v: s.concat(f"fp16[{4 + v}]", values=(V, zeros(f"fp16[{v}]")), axis=0)),
    ("H-DEFAULT", "error", 2, 1, ranged),
    ("H-DEFAULT", "error", (8,), LONG, lambda s, v: listed(s, SHORT, LONG, default=v)),
    ("H-UNBOUNDED", "error", -1, 8, lambda s, v: ranged(s, upper=v)),
    ("H-RANGE0", "warning", 0, 1, ranged),
    ("H-NOFLEX", "warning", "fp16[?]", V, relu),
    ("H-ENUM-N", "error", 129, 128, lambda s, v: listed(s, *[(n + 1,) for n in range(v)])),
    ("H-ENUM-N", "error", 2, 1,
     lambda s, v: in_ios17(lambda s: [listed(s, SHORT, LONG) for _ in range(v)])),
    ("H-ENUM-N", "error", [(8,)], [],
     lambda s, v: [listed(s, SHORT, LONG), listed(s, SHORT, LONG, *v)]),
    ("H-ENUM-PAIR", "error", SHORT, LONG,
     lambda s, v: [listed(s, SHORT, SHORT, LONG), listed(s, SHORT, v, LONG)]),
    ("H-ENUM-PAIR", "error", LONG, SHORT,
     lambda s, v: [listed(s, SHORT, LONG), listed(s, SHORT, LONG, default=v)]),
    ("H-ENUM-MIX", "error", ranged, read, lambda s, v: [listed(s, SHORT, LONG), v(s)]),
    ("H-STATE-MIX", "warning", conv, ranged, lambda s, v: [read(s), ranged(s), v(s)]),
    ("H-STATE-TYPE", "error", "fp32[32]", "fp16[32]", read),
    ("H-STATE-TYPE", "error", True, False, lambda s, v: read(s, optional=v)),
    ("H-STATE-TYPE", "error", V, CACHE, lambda s, v: written(s, lambda _: relu(s, v))[1]),
    ("H-STATE-CONST", "warning", zeros(CACHE), CACHE, lambda s, v: written(s, lambda _: v)[1]),
    ("H-STATE-ALIAS", "warning", 0, 1, lambda s, v: written(s, lambda x: relu(s, x))[v]),
    ("H-STATE-ANE-FLEX", "error", ranged, conv, lambda s, v: [read(s), v(s)]),
    ("H-STATE-ANE-32", "warning", "fp16[270]", "fp16[256]", read),
    ("H-STATE-ANE-N", "warning", 2, 1, lambda s, v: [read(s) for _ in range(v)]),
    ("H-STATE-ANE-SHIFT", "warning", shift, relu, lambda s, v: written(s, lambda x: v(s, x))[1]),
    ("H-MF-DESC", "error", "absent", "other",
     lambda s, v: twice(s, relu(s, V), default_function=v)),
    ("H-MF-SELECT", "warning", "[?]", "[4]",
     lambda s, v: twice(s, s.select(f"fp16{v}", cond=f"bool{v}", a=f"fp16{v}", b=0.0))),
    ("H-NOINPUT", "error", zeros(V), V, lambda s, v: in_ios17(lambda s: [s.relu(V, x=v)])),
    ("H-IMAGE-SIZE", "error", 0, 4, lambda s, v: s.returning(
        relu(s, "fp32[1,3,4,4]"), kind="image", color="RGB", shape=(1, 3, v, v))),
    ("H-RANGE-POOL", "warning", [1], [2], pooled),
    ("H-ENUM-CPU", "warning", "shape", "relu",
     lambda s, v: getattr(s, v)("int32[1]", x=listed(s, SHORT, LONG))),
    ("H-STATE-ANE-SINK", "warning", 0, 1,
     lambda s, v: relu(s, written(s, lambda x: relu(s, x))[v])),
    ("H-CONVT-SHAPE", "warning", None, [1, 1, 6], lambda s, v: spread(s, 6, output_shape=v)),
    ("W-SDPA-MASK", "warning", M, None, lambda s, v: attend(s, attn_mask=v)),
    ("W-EXTREME-CPU", "warning", "fp16[256]", "fp16[255]",
     lambda s, v: s.reduce_min("fp16[1]", x=v, keep_dims=True)),
    ("W-EXTREME-CPU", "warning", "tanh", "abs", lambda s, v: s.reduce_max(
        "fp16[1]", x=getattr(s, v)("fp16[?]", x="fp16[?]"), keep_dims=True)),
    ("W-RANK0-EXPAND", "warning", [], [1], lambda s, v: s.expand_dims(
        f"fp16{[1, *v]}", x=s.add(f"fp16{v}", x=f"fp16{v}", y=1.0), axes=[0])),
    ("N-ZERO-POINT", "warning", np.uint8(0), None, lambda s, v: s.dequantize(
        V, input=cast(s, V, "uint8[4]"), scale=1.0, zero_point=v)),
    ("N-SLOW-GPU", "warning", palettized, quantized, lambda s, v: linear(s, M, v(s))),
    ("N-SLOW-ANE", "warning", 8, 1, lambda s, v: linear(s, M, palettized(s, v), "fp16[4,16]")),
    ("N-SHAPE", "warning", "shape", "relu",
     lambda s, v: getattr(s, v)("int32[1]", x=listed(s, SHORT, LONG))),
    ("H-MF-RANGE", "warning", ranged, conv, lambda s, v: twice(s, v(s))),
    ("H-SLICEUPD", "error", "fp16[1]", "fp16[2]", lambda s, v: update(s, s.input(V), v, [1], [3])),
    ("H-SLICEUPD", "error", 0.0, [0.0], lambda s, v: update(s, s.input(V), v, "int32[1]", [3])),
    ("H-PAD-MODE", "error", [1, 0, 0, 0, 0, 0], [0, 0, 1, 0, 0, 0],
     lambda s, v: s.pad("fp16[?,?,4]", x="fp16[4,4,4]", pad=v, mode="reflect")),
    ("H-PAD-DYN", "error", "int32[2]", [0, 0], lambda s, v: s.pad(M, x=M, pad=v)),
    ("H-LINEAR-INT", "error", "int32[4,4]", M, linear),
    ("H-MATMUL-1D", "warning", V, "fp16[1,4]", lambda s, v: s.matmul(v, x=v, y=M)),
    ("H-GATHER-5D", "warning", 0, [0],
     lambda s, v: s.gather(f"fp16{[1] * (4 + np.ndim(v))}", x="fp16[2,1,1,1,1]", indices=v)),
    ("H-SQUEEZE", "error", [1], [0], lambda s, v: s.squeeze(V, x="fp16[1,4]", axes=v)),
    ("H-SDPA-FORM", "error", M, "fp16[1,4,4]", attend),
    ("H-SDPA-FORM", "error", "fp16[1,1,4,8]", HEADS, lambda s, v: attend(s, key=v, value=v)),
    ("H-SDPA-CPU", "error", "fp16[1,2,512]", "fp16[1,2,256]",
     lambda s, v: attend(s, v, query=relu(s, v))),
    ("H-SDPA-DYNMASK", "error", "fp16[?,4]", M, lambda s, v: attend(s, attn_mask=v)),
    ("H-GPU-ATTN", "warning", True, False,
     lambda s, v: s.matmul(M, x=M, y=s.softmax(M, x=M), transpose_y=v)),
    ("H-CONV-GROUP", "warning", [2], [1],
     lambda s, v: conv(s, weight="fp16[4,2,1]", groups=2, dilations=v, strides=[8])),
    ("H-DATADEP", "warning", "non_zero", "shape", lambda s, v: getattr(s, v)("int32[?]", x=V)),
    ("W-EPS", "warning", 1e-4, 0.0, lambda s, v: s.inverse(V, x=V, epsilon=v)),
    ("W-EPS-NORM", "error", 1e-12, 1e-5, lambda s, v: s.layer_norm(V, x=V, axes=[0], epsilon=v)),
    ("W-RMS", "warning", 2.0, 1.0,
     lambda s, v: s.reduce_mean("fp16[1]", x=s.pow(V, x=V, y=v), keep_dims=True)),
    ("W-MASK-CAST", "error", -1e9, -1e4,
     lambda s, v: masked(s, cast(s, s.mul("fp32[4]", x="fp32[4]", y=np.float32(v)), V))),
    ("W-MASK-ANE", "warning", -np.inf, -1e4, masked),
    ("W-SDPA-ANE", "warning", HEADS, "fp32[1,2,4,8]", attend),
    ("W-SDPA-GPU", "warning", "fp16[10,4,4]", "fp16[9,4,4]", biased_attention),
    ("W-SOFTPLUS", "error", V, "fp32[4]", lambda s, v: s.softplus(v, x=v)),
    ("W-LSE", "warning", lambda s: V, shifted,
     lambda s, v: s.reduce_log_sum_exp("fp16[1]", x=v(s), keep_dims=True)),
    ("W-LOGSOFTMAX", "warning", V, "fp32[4]", lambda s, v: s.log(v, x=s.softmax(v, x=v))),
    ("W-LOGSOFTMAX", "warning", lambda s: V, shifted,
     lambda s, v: s.cumsum(V, x=s.exp(V, x=v(s)))),
    ("W-POW2", "error", 2.0, 3.0, lambda s, v: s.pow(V, x=v, y=V)),
    ("W-INT-FP16", "warning", 4096, 2048,
     lambda s, v: cast(s, s.range_1d(f"int32[{v}]", start=0, end=v, step=1), f"fp16[{v}]")),
    ("W-INT-FP16", "warning", read, lambda s: CACHE,
     lambda s, v: cast(s, v(s), "int32[1,1,4,32]")),
    ("W-INT16", "error", 65537, 65536, look_up),
    ("W-INT16", "warning", "int16[4]", V, lambda s, v: cast(s, cast(s, "int32[4]", v), "fp32[4]")),
    ("W-INDEX", "error", -1, 0, lambda s, v: s.gather("fp16[1]", x=V, indices=[v])),
    ("W-INDEX", "error", 2, 1,
     lambda s, v: s.gather_nd("fp16[1]", x="fp16[4,2]", indices=[[3, v]])),
    ("W-SLICE-NEG", "error", ([-3], [-1]), ([1], [3]),
     lambda s, v: update(s, s.input(V), "fp16[2]", *v)),
    ("W-SLICE-NEG", "error", 1, 2,
     lambda s, v: s.slice_by_index(f"fp16[{v}]", x=V, begin=[v], end=[0], stride=[-1])),
    ("W-SQUEEZEMASK", "warning", ("fp16[]", True), ("fp16[1]", False),
     lambda s, v: s.slice_by_index(v[0], x=V, begin=[0], end=[1], squeeze_mask=[v[1]])),
    ("W-RESHAPE0", "error", 0, 4, lambda s, v: s.reshape("fp16[1,4]", x=V, shape=[1, v])),
    ("W-TIES", "warning", "argsort", "shape", lambda s, v: getattr(s, v)("int32[?]", x=V)),
    ("W-THRESH", "warning", "fp32[4]", "int32[4]",
     lambda s, v: cast(s, s.less("bool[4]", x=cast(s, v, V), y=0.1), V)),
    ("W-RANGE", "error", 1e-6, 0.07, counted),
    ("W-POOL1D", "error", "same_lower", "same",
     lambda s, v: s.avg_pool("fp16[1,1,4]", x="fp16[1,1,4]", kernel_sizes=[2], pad_type=v)),
    ("W-CONVT", "error", [0, 2], [1, 1], lambda s, v: spread(s, 4, pad_type="custom", pad=v)),
    ("W-CONVT", "error", 10, 9, lambda s, v: spread(s, v, strides=[2], output_shape=[1, 1, v])),
    ("W-GROUPCONV", "warning", 2, 4,
     lambda s, v: relu(s, conv(s, weight=f"fp16[4,{4 // v},1]", groups=v))),
    ("W-NAN-ANE", "warning", True, False, is_nan),
    ("W-STATE-CPU", "warning", 3, 2,
     lambda s, v: [update(s, read(s, V), "fp16[2]", [1], [3]) for _ in range(v)]),
    ("W-PASSTHRU", "warning", 0, 1,
     lambda s, v: [listed(s, SHORT, LONG), *s.function.inputs[v:]]),
    ("W-QUANT0", "warning", 0, 1, lambda s, v: linear(s, M, quantized(s, scale=[[v]]))),
    ("N-FP16", "warning", "fp32[4]", V, lambda s, v: cast(s, relu(s, v), "fp32[4]")),
    ("N-SHAPE", "warning", ranged, lambda s: listed(s, SHORT, LONG), lambda s, v: v(s)),
    ("N-LAYOUT", "warning", M, "fp16[1,1,4,4]", lambda s, v: s.matmul(v, x=v, y=v)),
    ("N-WIDTH", "warning", "fp16[1,4,1]", "fp16[1,4,32]", conv),
    ("N-STREAM", "warning", 2048, 1984,
     lambda s, v: s.linear(f"fp16[1,{v}]", x="fp16[1,4096]", weight=zeros(f"fp16[{v},4096]"))),
    ("N-RANK5", "warning", "fp16[1,1,2,4,8]", HEADS, attend),
    ("N-DIM", "warning", "fp16[16385]", "fp16[16384]", relu),
    ("N-DEPTH", "warning", 35, 34, lambda s, v: [read(s), *(s.softmax(V, x=V) for _ in range(v))]),
    ("N-OPS", "warning", relu, lambda s, x: x,
     lambda s, v: relu(s, s.gather(V, x=v(s, V), indices="int32[4]"))),
    ("N-SDPA", "warning", 2, 1, lambda s, v: [attend(s, "fp16[1,256,8]") for _ in range(v)]),
    ("N-STATE", "warning", "fp16[4,32]", CACHE, read),
    ("N-STATE", "warning", 128, 64,
     lambda s, v: update(s, read(s, "fp16[1,1,512,32]"), f"fp16[1,1,{v},32]", *["int32[4]"] * 2)),
    ("N-SMALL", "warning", V, "fp16[1024,1024]", relu),
    ("N-WEIGHTS", "warning", [[1, 1]] * 4, [[1]] * 4,
     lambda s, v: linear(s, M, quantized(s, scale=v))),
]
# fmt: on


def add_top_level_input(spec):
    spec.description.input.append(spec.description.functions[0].input[0])


def misfile_body(spec):
    bodies = spec.mlProgram.functions["main"].block_specializations
    bodies["CoreML7"].CopyFrom(bodies["CoreML8"])
    del bodies["CoreML8"]


def misname_constant(spec):
    constant, add = spec.mlProgram.functions["main"].block_specializations["CoreML8"].operations
    constant.outputs[0].name = add.inputs["y"].arguments[0].name = "0.weight"


FILE_CASES = [
    ("F-ENCODING", lambda spec: setattr(spec.mlProgram, "version", 2)),
    ("H-MF-DESC", add_top_level_input),
    ("H-MF-DESC", lambda spec: spec.description.functions.add(name="absent")),
    ("H-OPSET", misfile_body),
    ("H-NAME", misname_constant),
]


def model_of(make, value):
    s = Sketch()
    made = make(s, value)
    if isinstance(made, Model):
        return made
    return s.returning(*made) if isinstance(made, list) else s.returning(made)


def levels(findings, rule):
    return {finding.level for finding in findings if finding.rule == rule}


@pytest.mark.parametrize(("rule", "level", "bad", "good", "make"), CASES, ids=[c[0] for c in CASES])
def test_rule(rule, level, bad, good, make, tmp_path):
    scope = SCOPES[RULES[rule].units]
    units = "cpu_and_gpu" if "cpu_and_gpu" in scope else scope[-1]
    write(model_of(make, bad), tmp_path / "bad")
    write(model_of(make, good), tmp_path / "good")

    assert levels(check(tmp_path / "bad", units), rule) == {level}
    assert not levels(check(tmp_path / "good", units), rule)
    for other in SCOPES["any"]:
        assert bool(levels(check_model(model_of(make, bad), other), rule)) == (other in scope)


@pytest.mark.parametrize(("rule", "spoil"), FILE_CASES)
def test_rule_on_the_stored_file(rule, spoil, tmp_path):
    s = Sketch()
    write(twice(s, s.add(V, x=V, y=1.0)), tmp_path)
    assert check(tmp_path) == []

    spec = read_spec(tmp_path)
    spoil(spec)
    layout.Contents(tmp_path).specification().write_bytes(spec.SerializeToString())
    assert levels(check(tmp_path), rule) == {"error"}


@pytest.mark.parametrize(("rows", "expected"), [(32000, {"warning"}), (16000, set())])
def test_size_limit(rows, expected):
    s = Sketch()
    model = s.returning(linear(s, "fp16[1,16000]", f"fp16[{rows},16000]", f"fp16[1,{rows}]"))
    assert levels(check_model(model), "N-SIZE") == expected


def test_every_rule_that_can_be_decided_has_a_detector_and_a_case():
    decidable = {rule.id for rule in RULES.values() if not rule.unchecked}
    detectors = [*in_file.registered, *in_model.registered, *in_function.registered]
    assert {rule.id for rule, _ in detectors} == decidable
    assert {case[0] for case in [*CASES, *FILE_CASES]} | {"N-SIZE", "N-FILE"} == decidable


@pytest.mark.parametrize("seed", range(3))
def test_nonsense_operands_give_findings_and_no_crash(seed):
    random = np.random.default_rng(seed)
    for _, _, bad, _, make in CASES:
        for value in ["text", 7, [], [[-9, 9]], 0.5, True, "fp16[]", "int32[?,?]", ()]:
            model = model_of(make, bad)
            ops = next(iter(model.programs().values())).block.operations
            op = ops[random.integers(len(ops))]
            parameter = random.choice(sorted(op.inputs))
            s = Sketch()
            s.custom(x=value)
            del op.inputs[parameter]
            if operands := s.function.block.operations[0].inputs["x"]:
                op.inputs[str(parameter)] = operands
            assert all(finding.message for finding in check_model(model, "cpu_and_ne"))
