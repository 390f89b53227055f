"""The layouts for WhisperKit and whisper.cpp, called as those libraries' sources call them."""

import json

import numpy as np
import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer

import pippin
from pippin import Mismatch, PippinError
from pippin.package.types import DType
from pippin.verification.metrics import kl_divergences
from pippin.verification.speech import spoken_passage
from tests.support.sound import RATE, write_sound
from tests.support.speech import pretrained, whisper_checkpoint

SPEECH = spoken_passage(RATE)[5000:]
NAMES = ("MelSpectrogram", "AudioEncoder", "TextDecoder")
MOST_TOKENS = 224


def declared(model):
    return {x.name: x for x in (*model.interface.inputs, *model.interface.outputs)}


def raw(model, inputs, dtype):
    """Both libraries copy an output's bytes, whatever its type."""
    shapes = {name: feature.shape for name, feature in declared(model).items()}
    return {
        name: np.frombuffer(value.contiguous().numpy().tobytes(), dtype).reshape(shapes[name])
        for name, value in model.run(inputs).items()
    }


class WhisperKit:
    """After TextDecoder.swift: sizes come from declared shapes, and only the masks are reset."""

    def __init__(self, folder):
        self.mel, self.encoder, self.decoder = (pippin.load(folder / name) for name in NAMES)
        (self.window,) = declared(self.mel)["audio"].shape
        shape = declared(self.decoder)["key_cache"].shape
        self.caches = {name: np.zeros(shape, np.float16) for name in ("key_cache", "value_cache")}
        self.update = np.zeros((1, shape[3]), np.int32)
        self.padding = np.full((1, shape[3]), -10000, np.float16)

    def decode(self, samples, tokens):
        audio = {"audio": np.pad(samples, (0, self.window - len(samples)))}
        embeds = raw(self.encoder, raw(self.mel, audio, np.float16), np.float16)
        for at in range(MOST_TOKENS):
            self.update[0, at], self.padding[0, at] = (0, -10000) if at else (1, 0)
        results = []
        for at, token in enumerate(tokens):
            inputs = {"input_ids": np.int32([token]), "cache_length": np.int32([at])}
            masks = {"kv_cache_update_mask": self.update, "decoder_key_padding_mask": self.padding}
            results.append(raw(self.decoder, inputs | masks | self.caches | embeds, np.float16))
            for name, cache in self.caches.items():
                cache[0, :, 0, at] = results[-1][f"{name}_updates"][0, :, 0, 0]
            self.padding[0, at + 1], self.update[0, at], self.update[0, at + 1] = 0, 0, 1
        return {name: np.concatenate([each[name] for each in results]) for name in results[0]}


def features_of(extractor, samples):
    return extractor(samples, sampling_rate=RATE, return_tensors="pt").input_features


def assert_decodes_alike(kit, source, samples, tokens, most_kl=1e-4, most_moved=0.02):
    model, extractor, _ = source
    model.set_attn_implementation("eager")
    with torch.no_grad():
        ids = torch.tensor([tokens])
        wanted = model(features_of(extractor, samples), None, ids, output_attentions=True)
    found = kit.decode(samples, tokens)
    assert kl_divergences(torch.tensor(found["logits"][:, 0]), wanted.logits[0]).mean() < most_kl
    heads = model.generation_config.alignment_heads
    alignment = torch.stack([wanted.cross_attentions[n][0, head] for n, head in heads]).mean(0)
    assert np.abs(found["alignment_heads_weights"] - alignment.numpy()).sum(1).max() < most_moved


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    return whisper_checkpoint(folder), folder


@pytest.fixture(scope="module")
def folder(source, tmp_path_factory):
    path = tmp_path_factory.mktemp("kit") / "whisper-tiny.en"
    assert pippin.convert(source[1], path=path, layout="whisperkit", target="ios17").path == path
    return path


def test_the_folder_and_its_interfaces(source, folder):
    tokenizer = source[0][2]
    files = {*(f"{name}.mlpackage" for name in NAMES), "tokenizer.json", "tokenizer_config.json"}
    assert {each.name for each in folder.iterdir()} == files
    assert Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab() == tokenizer.get_vocab()
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    assert settings["tokenizer_class"].replace("Fast", "") == "PreTrainedTokenizer"
    models = [pippin.load(folder / name) for name in NAMES]
    features = [each for model in models for each in declared(model).values()]
    assert {x.name: x.shape for x in features} == {
        "audio": (32_000,),
        "melspectrogram_features": (1, 80, 1, 200),
        "encoder_output_embeds": (1, 32, 1, 100),
        **dict.fromkeys(["input_ids", "cache_length"], (1,)),
        **dict.fromkeys(["key_cache", "value_cache"], (1, 64, 1, 224)),
        **dict.fromkeys(["kv_cache_update_mask", "decoder_key_padding_mask"], (1, 224)),
        "logits": (1, 1, len(tokenizer)),
        **dict.fromkeys(["key_cache_updates", "value_cache_updates"], (1, 64, 1, 1)),
        "alignment_heads_weights": (1, 100),
    }
    others = {x.name: x.dtype for x in features if x.dtype is not DType.FP16}
    assert others == {"audio": DType.FP32, "input_ids": DType.INT32, "cache_length": DType.INT32}


def test_windows_follow_each_other_over_dirty_caches(source, folder):
    kit = WhisperKit(folder)
    for level, count in ((1, 23), (0.03, 9), (0, 15)):
        tokens = [257, *np.random.default_rng(count).integers(256, size=count).tolist()]
        assert_decodes_alike(kit, source[0], SPEECH[: 2 * RATE] * level, tokens)


def test_pippin_transcribes_with_the_folder(source, folder):
    model, extractor, tokenizer = source[0]
    expected = model.generate(features_of(extractor, SPEECH[: 2 * RATE]))[0]
    package = pippin.load_lm(folder)
    words = [token for token in expected if token < tokenizer.eos_token_id]
    assert package.generate(audio=SPEECH[: 2 * RATE]) == tokenizer.decode(words)
    assert package.transcribe(SPEECH[: 5 * RATE]).duration == 5


def test_other_alignment_heads_are_a_mismatch(source, folder, tmp_path):
    whisper_checkpoint(tmp_path, alignment_heads=[[0, 0]])
    with pytest.raises(Mismatch, match="alignment_heads_weights"):
        pippin.verify(folder, tmp_path)


@pytest.mark.sweep
def test_a_recording_verifies_the_folder_on_a_mac(source, folder, tmp_path, a_mac):
    file = tmp_path / "trials.safetensors"
    assert pippin.verify(folder, source[1], save=file).native[0].matches
    assert pippin.verify(folder, file).matches


def test_the_folder_compresses(source, folder, tmp_path):
    file = write_sound(tmp_path / "a.wav", SPEECH[: 3 * RATE])
    report = pippin.compress(folder, tmp_path / "small", "int8", calibration=file)
    assert {each.name for each in report.path.iterdir()} == {x.name for x in folder.iterdir()}
    assert report.compression.bytes < report.compression.float_bytes
    kit = WhisperKit(report.path)
    assert_decodes_alike(kit, source[0], SPEECH[:RATE] * 0.03, [257, 5, 6, 7], 2e-3, 0.1)


def test_in_float32_it_still_gives_halves_and_replaces_only_its_own_folder(source, tmp_path):
    options = {"layout": "whisperkit", "precision": "float32", "verify": False}
    for _ in range(2):
        path = pippin.convert(source[0][0], path=tmp_path / "kit", **options).path
    assert_decodes_alike(WhisperKit(path), source[0], SPEECH[:RATE], [257, 5, 6, 7])
    (path / "notes.txt").touch()
    for taken in (path, source[1], path / "notes.txt"):
        with pytest.raises(PippinError, match="left alone"):
            pippin.convert(source[0][0], path=taken, **options)


def test_a_distilled_model_has_no_alignment(tmp_path):
    whisper_checkpoint(tmp_path / "source", alignment_heads=[[7, 0]])
    pippin.convert(tmp_path / "source", path=tmp_path / "kit", layout="whisperkit", verify=False)
    assert "alignment_heads_weights" not in declared(pippin.load(tmp_path / "kit" / "TextDecoder"))


def assert_encodes_alike(path, source, limit):
    """After whisper-encoder.mm."""
    (model, extractor, _), encoder = source, pippin.load(path)
    assert {x.name: x.dtype for x in declared(encoder).values()} == dict.fromkeys(
        ["logmel_data", "output"], DType.FP32
    )
    for level in (1, 0.03, 0):
        features = features_of(extractor, SPEECH[: 20 * RATE] * level)
        actual = raw(encoder, {"logmel_data": features.numpy()}, np.float32)["output"]
        with torch.no_grad():
            expected = model.get_encoder()(features)[0].numpy()
        assert actual.shape == expected.shape
        assert np.linalg.norm(actual - expected) < limit * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("options", "limit"), [({"precision": "float16"}, 0.01), ({"compress": "int8"}, 0.03)]
)
def test_whisper_cpp(source, tmp_path, options, limit):
    path = tmp_path / "ggml-tiny.en-encoder"
    report = pippin.convert(source[1], path=path, layout="whisper.cpp", **options)
    assert (report.path.name, report.compute_units) == (f"{path.name}.mlpackage", "all")
    assert_encodes_alike(report.path, source[0], limit)
    assert pippin.verify(report.path, source[1], samples=SPEECH[: 3 * RATE]).matches


@pytest.mark.parametrize("layout", ["whisperkit", "whisper.cpp"])
def test_what_does_not_fit(source, tmp_path, layout):
    with pytest.raises(PippinError, match="is for Whisper"):
        pippin.convert(torch.nn.ReLU().eval(), torch.ones(2), path=tmp_path / "a", layout=layout)
    with pytest.raises(PippinError, match="context"):
        pippin.convert(source[1], path=tmp_path / "a", layout=layout, context=100)


@pytest.mark.hub
@pytest.mark.sweep
def test_whisper_tiny(tmp_path):
    name = "openai/whisper-tiny"
    source = pretrained(name, tf.AutoModelForSpeechSeq2Seq)
    kit = WhisperKit(pippin.convert(name, path=tmp_path / "kit", layout="whisperkit").path)
    for samples in (SPEECH[: 30 * RATE], SPEECH[30 * RATE : 40 * RATE] * 0.03):
        text = source[0].generate(features_of(source[1], samples), language="en")[0].tolist()
        tokens = [50258, 50259, 50359, 50363, *text]
        assert_decodes_alike(kit, source, samples, tokens, most_kl=1e-3, most_moved=0.1)
    report = pippin.convert(name, path=tmp_path / "encoder", layout="whisper.cpp")
    assert report.compute_units == "all"
    assert_encodes_alike(report.path, source, 0.01)
