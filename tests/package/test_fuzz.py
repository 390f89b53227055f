"""A damaged package either reads, and can then be used, or gets one PippinError."""

import json
import random
import shutil
from contextlib import suppress

import pytest

from pippin import PippinError
from pippin.package.metadata import Loading
from pippin.package.reader import read, read_spec
from pippin.package.signature import Signatures
from pippin.package.summary import summarize
from pippin.package.text import program_text
from pippin.package.writer import write
from tests.package import models
from tests.package.models import SPEC, WEIGHTS

pytestmark = pytest.mark.filterwarnings("error")

ROUNDS = [300, pytest.param(10_000, marks=pytest.mark.sweep)]
NUMBERS = [0, 1, 2, 3, 10, 21, 23, 64, 255, -1, 1 << 31, (1 << 63) - 1]
STRINGS = ["", ".", "..", "x", "const", "classify", "constexpr_lut_to_dense", "\0", "é" * 300]
JSON_VALUES = [*NUMBERS, *STRINGS, None, True, 1e999, [], {}, [[]], {"kind": "tuple"}]


@pytest.fixture
def package(tmp_path):
    return models.written(models.varied(), tmp_path)


def use(package):
    copy = package.with_name("copy.mlpackage")
    with suppress(PippinError):
        model = read(package)
        for constant in model.constants():
            assert constant.array().shape == constant.shape
        program_text(model)
        summarize(model)
        shutil.rmtree(copy, ignore_errors=True)
        write(model, copy)


def mutated_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        place, length = rng.randrange(len(data)), rng.choice([1, 1, 1, 4, 8])
        data[place : place + length] = rng.choice([rng.randbytes(length)] * 4 + [b"", b"\xff" * 9])
    return data


def mutated_json(node, rng):
    if not isinstance(node, dict | list) or not node or rng.random() < 0.1:
        return rng.choice(JSON_VALUES)
    node = node.copy()
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if rng.random() < 0.1:
        del node[key]
    else:
        node[key] = mutated_json(node[key], rng)
    return node


def messages(message):
    yield message
    for field, value in message.ListFields():
        if hasattr(value, "ListFields"):
            yield from messages(value)
        elif field.message_type:
            items = [value[key] for key in sorted(value)] if hasattr(value, "keys") else value
            for item in items:
                if hasattr(item, "ListFields"):
                    yield from messages(item)


def mutate_field(spec, rng):
    message = rng.choice(list(messages(spec)))
    field = rng.choice(message.DESCRIPTOR.fields or [None])
    if field is None:
        return
    value, new = getattr(message, field.name), rng.choice(NUMBERS + STRINGS)
    # Protobuf turns down a value of the wrong type, and the spec then stays as it was.
    with suppress(TypeError, ValueError, AttributeError):
        if rng.random() < 0.25:
            message.ClearField(field.name)
        elif hasattr(value, "SetInParent"):
            value.SetInParent()
        elif hasattr(value, "add"):
            value.add()
        elif hasattr(value, "append"):
            value.append(new)
        else:
            setattr(message, field.name, new)


@pytest.mark.parametrize("rounds", ROUNDS)
@pytest.mark.parametrize("name", [WEIGHTS, SPEC, "Manifest.json"])
def test_random_bytes(name, rounds, package):
    rng, original = random.Random(1), (package / name).read_bytes()
    for _ in range(rounds):
        (package / name).write_bytes(mutated_bytes(original, rng))
        use(package)


@pytest.mark.parametrize("rounds", ROUNDS)
def test_random_manifest_fields(rounds, package):
    rng, original = random.Random(2), json.loads((package / "Manifest.json").read_text())
    for _ in range(rounds):
        (package / "Manifest.json").write_text(json.dumps(mutated_json(original, rng)))
        use(package)


@pytest.mark.parametrize("rounds", ROUNDS)
def test_random_specification_fields(rounds, package):
    rng, original = random.Random(3), read_spec(package)
    for _ in range(rounds):
        spec = type(original).FromString(original.SerializeToString())
        for _ in range(rng.randint(1, 4)):
            mutate_field(spec, rng)
        (package / SPEC).write_bytes(spec.SerializeToString())
        use(package)


@pytest.mark.parametrize("rounds", ROUNDS)
def test_random_metadata(rounds):
    leaf = {"kind": "tensor", "feature": "x", "dtype": "float32", "rank": 2}
    result = {"kind": "dict", "keys": ["a", 1], "children": [leaf, {"kind": "fixed", "value": 1}]}
    signature = {"parameters": ["x"], "arguments": {"x": leaf}, "result": result}
    original = {
        "format": 1,
        "loading": {"compute_units": "all"},
        "signatures": {"functions": {"main": signature}},
    }
    rng, model = random.Random(4), models.linear()
    texts = ["[" * 100_000, '{"format":1,"a":' + "9" * 100_000 + "}"]
    for _ in range(rounds):
        texts.append(json.dumps(mutated_json(original, rng)))
        texts.append(mutated_bytes(json.dumps(original).encode(), rng).decode("latin-1"))
    for text in texts:
        model.user_metadata["pippin"] = text
        for reader in (Loading.read, Signatures.read, summarize):
            with suppress(PippinError):
                reader(model)
