"""Whisper, from a checkpoint to a transcript, beside transformers' `generate`."""

import re

import numpy as np
import pytest
import torch
import transformers as tf

import pippin
from pippin import Mismatch, PippinError
from pippin.generation.transcript import Segment, Transcript
from pippin.generation.whisper import Phrase, phrases
from pippin.package.speech import Timestamps
from pippin.runtime.audio import read_audio
from pippin.verification.speech import spoken_passage
from tests.support.sound import RATE, speak, write_sound
from tests.support.speech import pretrained, whisper_checkpoint

SPEECH = spoken_passage(RATE)[5000:]
SHORT = SPEECH[: 2 * RATE]


def features_of(extractor, samples):
    is_long = len(samples) > extractor.n_samples
    whole = {"truncation": False, "padding": "longest"} if is_long else {}
    return extractor(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features


def generated(source, samples, **options):
    """The text, and the times of each segment that has any."""
    model, extractor, tokenizer = source
    if "prompt" in options:
        options["prompt_ids"] = tokenizer.get_prompt_ids(options.pop("prompt"), "pt")
    options["return_timestamps"] = options.pop("timestamps", None)
    result = model.generate(features_of(extractor, samples), return_segments=True, **options)
    texts, times = [], []
    for each in result["segments"][0]:
        texts.append(tokenizer.decode([t for t in each["tokens"] if t < tokenizer.eos_token_id]))
        if texts[-1].strip():
            times.append([min(each[at], len(samples) // 160 / 100) for at in ("start", "end")])
    return "".join(texts).strip(), times


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    source = whisper_checkpoint(folder / "source")
    report = pippin.convert(folder / "source", path=folder / "whisper", precision="float32")
    assert report.verification.inputs == ["speech", "quiet speech", "silence"]
    assert "transcribe" in report.usage
    return source, report.path, pippin.load_lm(report.path)


@pytest.mark.parametrize("level", [1, 0.03, 0])
def test_the_text_is_transformers(converted, level):
    source, _, model = converted
    assert model.generate(audio=SHORT * level) == generated(source, SHORT * level)[0]


@pytest.mark.parametrize(
    "options",
    [
        {"language": "de"},
        {"language": "English", "task": "translate"},
        {"task": "translate"},
        {"timestamps": True},
        {"prompt": "Marta"},
        {"num_beams": 3},
        {"max_new_tokens": 5},
    ],
    ids=str,
)
def test_options(converted, options):
    source, _, model = converted
    assert model.transcribe(SHORT, **options).text == generated(source, SHORT, **options)[0]


def test_the_language_is_detected(converted):
    (whisper, extractor, tokenizer), _, model = converted
    token = whisper.detect_language(features_of(extractor, SHORT))
    assert f"<|{model.transcribe(SHORT).language}|>" == tokenizer.convert_ids_to_tokens(token)[0]
    assert model.transcribe(SHORT, language="german").language == "de"


@pytest.mark.parametrize("length", [32_160, 62_500, 62_720, 130_001])
def test_a_long_recording(converted, monkeypatch, length):
    """Its end is quiet, where a floor by each window's own peak would differ."""
    source, _, model = converted
    samples = SPEECH[:length] * np.geomspace(1, 1e-3, length, dtype=np.float32)
    seen, encode = [], model.driver.encode
    monkeypatch.setattr(model.driver, "encode", lambda *x: seen.append(x[0]) or encode(*x))
    wanted = []
    encoder = source[0].get_encoder()
    with encoder.conv1.register_forward_pre_hook(lambda _, args: wanted.append(args[0])):
        text, times = generated(source, samples, language="en")
    transcript = model.transcribe(samples, language="en")
    for actual, expected in zip(seen, wanted, strict=True):
        np.testing.assert_allclose(actual["input_features"], expected, atol=2e-3)
    assert transcript.text == text
    np.testing.assert_allclose([x.end for x in transcript.segments], np.array(times)[:, 1])
    assert transcript.duration == length / RATE
    assert "".join(model.stream(audio=samples, language="en")).strip() == text


@pytest.mark.parametrize(
    ("tokens", "found", "step"),
    [
        ([1, 2], [(0, 500, [1, 2])], 500),
        ([12, 1, 30], [(10, 190, [1])], 500),
        ([11, 1, 20, 21, 2, 30], [(0, 90, [1]), (100, 190, [2])], 500),
        ([11, 1, 20, 20, 2], [(0, 90, [1])], 90),
        ([11, 1, 20, 25], [(0, 90, [1])], 90),
        ([11, 11], [(0, 0, [])], 500),
        ([], [(0, 500, [])], 500),
    ],
)
def test_phrases(tokens, found, step):
    assert phrases(tokens, Timestamps(off=10, step=10), 500) == ([Phrase(*x) for x in found], step)


def test_subtitles():
    segments = [Segment(0, 59.9996, "One."), Segment(3661.5, 3662.25, "word " * 9 + "end")]
    assert Transcript(segments=segments).srt() == (
        "1\n00:00:00,000 --> 00:01:00,000\nOne.\n\n"
        f"2\n01:01:01,500 --> 01:01:02,250\n{'word ' * 7}word\nword end\n\n"
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"lang_to_id": None, "task_to_id": None, "forced_decoder_ids": [[1, 264]]},
        {"language": "german", "task": "translate", "return_timestamps": True},
        pytest.param({"forced_decoder_ids": None}, marks=pytest.mark.sweep),
    ],
    ids=["English only", "fine-tuned", "nothing forced"],
)
def test_the_checkpoints_own_prompt(tmp_path, settings):
    source = whisper_checkpoint(tmp_path / "source", **settings)
    options = {"precision": "float32", "verify": False}
    path = pippin.convert(tmp_path / "source", path=tmp_path / "whisper", **options).path
    assert pippin.load_lm(path).generate(audio=SHORT) == generated(source, SHORT)[0]


def test_the_command(converted, cli, tmp_path):
    source, path, _ = converted
    file = write_sound(tmp_path / "a.mp3", SPEECH[: 5 * RATE], RATE, "mp3")
    expected = generated(source, read_audio(file), language="de")[0]
    assert cli("transcribe", path, file, "--language", "de").out == expected + "\n"
    data = cli("transcribe", path, file, "--language", "de", "--json").json
    assert (data["text"], data["language"]) == (expected, "de")
    assert data["duration"] == len(read_audio(file)) / RATE
    assert re.match(r"1\n00:00:0\d,\d{3} --> ", cli("transcribe", path, file, "--srt").out)
    for arguments, message in [
        (("transcribe", path, file, "--language", "elvish"), "It has de, en."),
        (("generate", path, "Hello"), "pippin transcribe"),
        (("chat", path), "pippin transcribe"),
    ]:
        outcome = cli(*arguments)
        assert outcome.status == 2
        assert message in outcome.err


@pytest.mark.parametrize("length", [1, 159, 32_001, 32_159])
def test_lengths_at_the_edges(converted, length):
    transcript = converted[2].transcribe(SPEECH[:length], timestamps=True)
    assert transcript.duration == length / RATE
    assert all(0 <= x.start <= x.end <= transcript.duration + 0.01 for x in transcript.segments)


def test_bad_calls(converted):
    model = converted[2]
    for call in (
        lambda: model.generate("Hello"),
        lambda: model.transcribe(SHORT, task="sing"),
        lambda: model.transcribe(SHORT, volume=11),
        lambda: model.session(source=SPEECH),
    ):
        with pytest.raises(PippinError):
            call()


def test_the_front_end_is_verified_against_the_sources(converted, tmp_path):
    (whisper, _, tokenizer), path, _ = converted
    for each in (whisper, tf.WhisperFeatureExtractor(chunk_length=2, n_fft=64), tokenizer):
        each.save_pretrained(tmp_path)
    with pytest.raises(Mismatch):
        pippin.verify(path, tmp_path, tolerance=1e-5)
    assert pippin.verify(path, path.parent / "source", tolerance=1e-5).matches


def test_for_the_neural_engine_compressed_on_the_users_recordings(tmp_path):
    _, extractor, _ = whisper_checkpoint(tmp_path / "source")
    file = write_sound(tmp_path / "a.wav", SPEECH[: 5 * RATE])
    options = {"layout": "ane", "compress": "int8", "calibration": file, "samples": [file]}
    report = pippin.convert(tmp_path / "source", path=tmp_path / "whisper", **options)
    assert "the samples" in report.verification.inputs
    quiet = SHORT * 1e-3
    (actual,) = pippin.load(report.path).entry("features").run({"audio": quiet[None]}).values()
    torch.testing.assert_close(actual, features_of(extractor, quiet), atol=2e-3, rtol=0)
    assert pippin.load_lm(report.path).transcribe(file).segments


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["gpu", "whisperkit", "whisper.cpp"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_checkpoint_stored_in_16_bits(tmp_path, layout, dtype):
    whisper_checkpoint(tmp_path / "source")[0].to(dtype).save_pretrained(tmp_path / "source")
    report = pippin.convert(tmp_path / "source", path=tmp_path / "whisper", layout=layout)
    assert report.verification.matches


@pytest.mark.hub
@pytest.mark.sweep
def test_whisper_tiny(tmp_path):
    name = "openai/whisper-tiny"
    source = pretrained(name, tf.AutoModelForSpeechSeq2Seq)
    model = pippin.load_lm(pippin.convert(name, path=tmp_path / "a", precision="float32").path)
    german = read_audio(
        speak("Guten Morgen. Heute ist das Wetter schön.", tmp_path / "a.wav", "de")
    )
    assert model.transcribe(german).language == "de"
    for samples in (german, SPEECH[: 20 * RATE], SPEECH[: 20 * RATE] * 0.03, np.tile(SPEECH, 3)):
        assert model.generate(audio=samples) == generated(source, samples)[0]
