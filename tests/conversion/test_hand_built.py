import numpy as np
import pytest

import pippin
from pippin.apple import coremltools, mil
from pippin.package.reader import read
from tests.support.apple import read_back

mb = mil.Builder
Q, KV = mil.Symbol("queries"), mil.Symbol("keys")
WEIGHT = np.random.default_rng(0).normal(size=(16, 16)).astype(np.float32) / 4


def attention():
    specs = [mb.TensorSpec((1, Q, 16)), mb.TensorSpec((1, KV, 16))]

    @mb.program(input_specs=specs, opset_version=coremltools.target.iOS18)
    def program(q, k):
        scores = mb.matmul(x=mb.linear(x=q, weight=WEIGHT), y=k, transpose_y=True)
        mixed = mb.matmul(x=mb.softmax(x=mb.mul(x=scores, y=0.25)), y=k)
        return mb.reshape(x=mixed, shape=mb.shape(x=q), name="attended")

    return program


@pytest.mark.parametrize(("queries", "functions"), [([2, 3, 5], 6), ([3], 1)])
def test_every_combination_of_symbolic_sizes_runs(path, queries, functions):
    pippin.convert(attention(), path=path, sizes={"queries": queries, "keys": [4, 7]})
    read_back(path)

    assert len(read(path).functions) == functions
    random = np.random.default_rng(1)
    for length, keys in [(queries[0], 7), (queries[-1], 4)]:
        q, k = random.normal(size=(1, length, 16)), random.normal(size=(1, keys, 16))
        weights = np.exp(q @ WEIGHT.T @ k.mT / 4)
        result = pippin.load(path).predict({"q": q, "k": k})["attended"]
        np.testing.assert_allclose(result, weights / weights.sum(-1, keepdims=True) @ k, atol=1e-2)


def test_a_single_symbol_is_enumerated(path):
    program = mb.program(input_specs=[mb.TensorSpec((Q, 2))])(lambda x: mb.relu(x=x, name="y"))
    pippin.convert(program, path=path, sizes={"queries": [1, 4]})

    assert read(path).functions["main"].interface.inputs[0].enumerated == ((1, 2), (4, 2))
    assert pippin.load(path).predict({"x": [[-1, 2]]})["y"].tolist() == [[0, 2]]


def test_each_symbol_needs_sizes(path):
    with pytest.raises(pippin.PippinError, match=r"symbolic sizes are \['keys', 'queries'\]"):
        pippin.convert(attention(), path=path, sizes={"keys": [4]})


def test_an_op_that_the_target_defines_differently_is_refused(path):
    program = mb.program(input_specs=[mb.TensorSpec((4,))])(lambda x: mb.gather(x=x, indices=[-1]))
    with pytest.raises(pippin.Refused, match="opset_version"):
        pippin.convert(program, path=path)
