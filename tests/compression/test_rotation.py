"""Rotations: exact wherever they are applied, and applied where they help."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import pippin
from pippin import Compression, runtime
from pippin.compression.rotation.bases import Basis, block_for, rotation
from pippin.compression.rotation.changes import Change
from pippin.compression.rotation.rewrite import changed
from pippin.compression.rotation.spaces import Layers
from pippin.compression.tables import table_kind
from pippin.compression.weights import find_weights
from pippin.conversion.draft import read_with_origins
from pippin.generation import from_models
from pippin.verification.prose import passage
from tests.compression.helpers import byte_tokenizer, operations, sqnr, tiny_llama
from tests.support.apple import read_back
from tests.support.language import random_tokens, tiny
from tests.support.seq2seq_types import text_source, tiny_seq2seq

WIDE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "head_dim": 32}


def layers_of(models):
    return Layers(models, [each for each in find_weights(models) if not table_kind(each)])


def with_every_rewrite(models):
    """All spaces are rotated, and each other weight gets a basis of its own."""
    torch.manual_seed(0)
    layers = layers_of(models)
    spaces = layers.spaces()
    folded = {weight: basis for space in spaces for weight, basis in space.readers.items()}
    blocks = {weight: space.block for space in spaces for weight in space.writers}
    changes = []
    for weight in layers.weights:
        size = weight.columns
        own = Basis(block_for(size), 1 / (torch.rand(size) + 0.5).half().float())
        if weight.is_looked_up and size % 3:
            own = Basis(matrix=(torch.eye(size) + torch.randn(size, size) / size).half().float())
        basis, evens = folded.get(weight, own), not weight.is_looked_up
        changes.append(Change(weight, basis, weight in folded, blocks.get(weight, 0), evens))
    constants = {each.weight.constant: each.constant for each in changes}
    new = changed(models, changes, spaces, constants)
    assert constants.keys().isdisjoint(each for model in new for each in model.constants())
    return new, spaces


def conversation(models, **source):
    """A prompt and then single steps, so that the functions meet in the cache."""
    session, tokens = from_models(models).session(**source), random_tokens(24, 100)
    return np.concatenate([session.feed(tokens[:20]), *(session.feed([x]) for x in tokens[20:])])


def assert_exact(model, path, options, **source):
    models = read_with_origins(pippin.convert(model, path=path, verify=False, **options).path)
    new, spaces = with_every_rewrite(models)
    assert sqnr(conversation(models, **source), conversation(new, **source)) > 45
    return spaces


@pytest.mark.parametrize("block", [16, 17, 48, 64])
def test_a_rotation_keeps_lengths_and_means_and_spreads_every_channel(block):
    matrix = rotation(block)
    assert torch.allclose(matrix @ matrix.T, torch.eye(block), atol=1e-5)
    assert torch.allclose(matrix.sum(1), torch.ones(block), atol=1e-5)
    assert matrix.abs().max() < 3 / block**0.5


@pytest.mark.parametrize(
    ("model_type", "options", "readers"),
    [
        # The stream is read by five weights in each layer, and a layer's values by one.
        ("llama", {}, [10, 1, 1]),
        ("llama", {"layout": "ane"}, [10, 1, 1]),
        ("llama", {"layout": "ane", "parts": 2}, [1, 1]),
        ("gpt2", {"layout": "swift"}, [4]),
        ("gpt2", {"layout": "ane"}, [4]),
        # Norms with weights lie between its layers and its stream.
        ("gemma2", {}, [1, 1]),
    ],
)
def test_streams_and_values_are_found_and_rotated_exactly(model_type, options, readers, tmp_path):
    model = tiny(model_type, **WIDE, tie_word_embeddings=True)
    spaces = assert_exact(model, tmp_path / "m", options)
    assert [len(space.readers) for space in spaces] == readers


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["gpu", "ane"])
@pytest.mark.parametrize(
    "model_type",
    [
        "bloom",
        "cohere",
        "falcon",
        "gemma3_text",
        "gpt_neox",
        "granite",
        "lfm2",
        "mamba",
        "mistral",
        "mixtral",
        "olmo2",
        "opt",
        "phi",
        "phi3",
        "qwen3",
        "stablelm",
    ],
)
def test_other_architectures_are_rotated_exactly(model_type, layout, tmp_path):
    sizes = WIDE | {"sliding_window": 8} if model_type in ("mistral", "gemma3_text") else WIDE
    if model_type == "falcon":
        sizes = {"hidden_size": 64}
    assert_exact(tiny(model_type, **sizes), tmp_path / "m", {"layout": layout})


@pytest.mark.parametrize(("model_type", "layout"), [("t5", "ane"), ("bart", "gpu")])
def test_an_encoder_and_its_decoder_are_rotated_exactly(model_type, layout, tmp_path):
    model = tiny_seq2seq(model_type, d_model=64, d_kv=16)
    options = {"layout": layout, "context": 64}
    assert_exact(model, tmp_path / "m", options, source=text_source(12))


class Stream(nn.Module):
    """Something is done to the stream half way."""

    def __init__(self, midway):
        super().__init__()
        self.midway = midway
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(48), nn.Linear(48, 64), nn.GELU(), nn.Linear(64, 48))
            for _ in range(8)
        )
        for block in self.blocks:
            nn.init.normal_(block[0].weight, 1).data[0] = 0
            nn.init.normal_(block[0].bias)

    def forward(self, x):
        for block in self.blocks[:4]:
            x = x + block(x)
        x = seen = self.midway(x)
        for block in self.blocks[4:]:
            x = x + block(x)
        return x, seen


@pytest.mark.parametrize(
    "midway",
    [
        torch.relu,
        lambda x: x * x / 8,
        lambda x: x * torch.linspace(0, 2, 48) + 1,
        lambda x: x - x.mean(-1, keepdim=True) * x[..., 5:6],
        lambda x: x / (1 + x.square().mean(1, keepdim=True)),
        lambda x: x.roll(8, -1) + x.roll(16, -1),
        lambda x: x + x.flip(-1),
        lambda x: x + x.unflatten(-1, (3, 16)).transpose(-1, -2).flatten(-2),
        lambda x: x + torch.cat([x[..., ::2], x[..., 1::2]], -1),
        lambda x: (x @ x.mT).softmax(-1) @ x,
    ],
)
def test_an_op_that_does_not_commute_sees_what_it_did(midway, tmp_path):
    torch.manual_seed(0)
    sizes = ({0: torch.export.Dim("batch", max=8), 1: torch.export.Dim("length", max=32)},)
    options = {"precision": "float32", "dynamic_shapes": sizes, "verify": False}
    model = Stream(midway).eval()
    path = pippin.convert(model, (torch.randn(2, 6, 48),), path=tmp_path / "m", **options).path
    (new,), spaces = with_every_rewrite(read_with_origins(path))
    assert spaces
    x = torch.randn(3, 5, 48)
    for expected, found in zip(
        model(x), runtime.from_model(new).run({"x": x}).values(), strict=True
    ):
        assert sqnr(expected, found) > 90


@pytest.fixture(scope="module")
def spiky(tmp_path_factory):
    """A model with outliers, as trained ones have, in some columns of its weights."""
    model = tiny("llama", vocab_size=256, **WIDE | {"hidden_size": 128, "intermediate_size": 256})
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 2:
                weight[:, 5::32] *= 12
                weight /= 2
    options = {"layout": "ane", "context": 64, "tokenizer": byte_tokenizer(), "verify": False}
    return pippin.convert(model, path=tmp_path_factory.mktemp("spiky") / "m", **options).path


def test_rotation_lowers_the_loss_in_forms_with_no_known_fault(spiky, tmp_path):
    reports = {
        name: pippin.compress(spiky, tmp_path / name, Compression("palette4", rotation=name))
        for name in ("none", "folded", "all")
    }
    none, folded, rotated = (each.compression for each in reports.values())
    assert rotated.loss.kl < 0.8 * none.loss.kl and folded.loss.kl < none.loss.kl
    assert not none.rotations and "Rotated: " in str(rotated)
    assert {each.rule for each in reports["all"].findings} <= {
        each.rule for each in reports["none"].findings
    }
    read_back(reports["all"].path)
    assert folded.rotations.get("at run time", 0) <= 1, "only the embedding may get ops"
    again = pippin.compress(reports["all"].path, tmp_path / "again", "palette3")
    assert "rotation" in {weight.reason for weight in again.compression.weights}


def test_weights_without_outliers_are_left_as_they_are(tmp_path):
    report = pippin.convert(tiny_llama(), path=tmp_path / "m", compress="palette4")
    assert not report.compression.rotations


def test_weights_that_a_rule_keeps_dense_keep_their_values(spiky, tmp_path):
    request = Compression("palette4", rules={"layers.0": "none"})
    report = pippin.compress(spiky, tmp_path / "m", request)
    assert report.compression.rotations

    def first_layer(path):
        weights = find_weights(read_with_origins(path))
        return {
            x.name: x.constant.array().tobytes()
            for x in weights
            if "layers.0." in x.name and "_proj.weight" in x.name
        }

    assert first_layer(report.path) == first_layer(spiky) != {}


def test_a_norm_may_have_weights_near_zero_and_large_biases(tmp_path):
    """As Whisper's have. Little is then known of what such a weight multiplies."""
    torch.manual_seed(0)
    model = Stream(nn.Identity()).eval()
    for norm, *_ in model.blocks:
        norm.weight.data[:16], norm.bias.data[:16] = 1e-4, 30 * torch.randn(16)
    calls = [torch.randn(4, 64, 48) for _ in range(5)]
    options = {"compress": "palette6", "calibration": calls}
    report = pippin.convert(model, (calls[0],), path=tmp_path / "m", **options)
    assert report.compression.loss.sqnr > 25


@pytest.mark.hub
def test_one_huge_weight_does_not_make_rotation_a_loss(tmp_path):
    """MiniLM's first layer has one, whose input is large only at a text's first token."""
    source = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(source)
    ids = transformers.AutoTokenizer.from_pretrained(source)(passage()).input_ids
    example, *texts = torch.tensor(ids[:512]).view(4, 1, 128)
    expected, found = torch.cat([model(text)[0] for text in texts]), {}
    for name in ("none", "all"):
        options = {"compress": Compression("palette4", rotation=name), "verify": False}
        package = pippin.load(
            pippin.convert(model, (example,), path=tmp_path / name, **options).path
        )
        results = [package.predict({"input_ids": text})["last_hidden_state"] for text in texts]
        found[name] = sqnr(expected, np.concatenate(results))
    assert found["all"] > found["none"] + 1


def test_w8a8_takes_its_ranges_from_the_rotated_inputs(tmp_path):
    torch.manual_seed(0)
    model = nn.Linear(512, 512).eval()
    loudness = torch.ones(512).index_fill(0, torch.tensor([3, 200]), 300)
    calls = [torch.randn(64, 512) * loudness for _ in range(10)]
    reports = [
        pippin.convert(
            model,
            (calls[0],),
            path=tmp_path / name,
            compress=Compression("w8a8", rotation=name),
            calibration=calls,
        )
        for name in ("none", "all")
    ]
    assert [len(operations(each.path, "quantize")) for each in reports] == [0, 1]
    assert reports[1].compression.loss.sqnr > 30


def test_max_size_counts_the_rotations(spiky, tmp_path):
    report = pippin.compress(spiky, tmp_path / "m", max_size="320kB")
    assert report.compression.rotations and 300_000 < report.size_bytes <= 320_000
