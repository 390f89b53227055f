"""CTC models, from a checkpoint to a transcript."""

import numpy as np
import pytest
import torch
import transformers as tf

import pippin
from pippin import PippinError
from pippin.runtime.audio import read_audio
from pippin.verification.speech import spoken_passage
from tests.support.sound import RATE, speak, write_sound
from tests.support.speech import ctc_checkpoint, pretrained

SPEECH = spoken_passage(RATE)
OTHER_KINDS = [
    *("data2vec-audio", "hubert", "sew", "sew-d", "unispeech", "unispeech-sat"),
    *("wav2vec2-conformer", "wavlm", "wav2vec2-bert", "parakeet_ctc"),
]


def text_of(source, samples, **how):
    model, extractor, tokenizer = source
    with torch.no_grad():
        logits = model(**extractor(samples, sampling_rate=RATE, return_tensors="pt")).logits
    return tokenizer.decode(logits[0].argmax(-1), **how)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ctc")
    source = ctc_checkpoint(folder / "source")
    report = pippin.convert(folder / "source", path=folder / "ctc", precision="float32")
    assert "transcribe" in report.usage
    return source, report.path


@pytest.mark.parametrize("level", [1, 0.03, 0])
def test_the_text_is_transformers(converted, level):
    source, path = converted
    samples = SPEECH[5000:123_456] * level
    assert pippin.load_lm(path).generate(audio=samples) == text_of(source, samples)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_other_kinds(tmp_path, kind):
    source = ctc_checkpoint(tmp_path / "source", kind)
    samples = SPEECH[5000:53_080]
    # SEW branches on whether it has an odd number of frames.
    options = {"precision": "float32", "sizes": {"samples": [48_080]} if "sew" in kind else None}
    path = pippin.convert(tmp_path / "source", path=tmp_path / "ctc", **options).path
    assert pippin.load_lm(path).generate(audio=samples) == text_of(source, samples)


def test_a_long_recording_is_cut_as_the_pipeline_cuts_it(converted):
    (model, extractor, tokenizer), path = converted
    samples = np.tile(SPEECH, 2)[: 75 * RATE]
    pipeline = tf.pipeline(
        "automatic-speech-recognition", model, tokenizer=tokenizer, feature_extractor=extractor
    )
    transcript = pippin.load_lm(path).transcribe(samples)
    assert transcript.text == pipeline(samples, chunk_length_s=30)["text"]
    assert transcript.duration == 75
    assert 74 < transcript.segments[-1].end <= 75


def test_segments_start_and_end_with_words(converted):
    source, path = converted
    samples = SPEECH[: 12 * RATE]
    letters = text_of(source, samples, output_char_offsets=True).char_offsets
    times = [(x["start_offset"] / 50, x["end_offset"] / 50) for x in letters if x["char"] != " "]
    starts, ends = zip(*times, strict=True)
    transcript = pippin.load_lm(path).transcribe(samples)
    assert len(transcript.segments) > 1
    assert all(x.start in starts and x.end in ends for x in transcript.segments)
    assert "".join(x.text for x in transcript.segments).replace(" ", "") == transcript.text.replace(
        " ", ""
    )


def test_a_sound_shorter_than_a_frame(converted):
    assert pippin.load_lm(converted[1]).transcribe(SPEECH[9000:9010]).duration == 10 / RATE


def test_the_command(converted, cli, tmp_path):
    source, path = converted
    file = write_sound(tmp_path / "a.m4a", SPEECH[: 9 * RATE].repeat(2), RATE, "aac", "stereo")
    expected = text_of(source, read_audio(file))
    plain = cli("transcribe", path, file)
    assert (plain.status, plain.out, plain.err) == (0, expected + "\n", "Transcribing...\n")
    data = cli("transcribe", path, file, "--json").json
    assert data["text"] == expected
    assert data["segments"][0].keys() == {"start", "end", "text"}
    subtitles = cli("transcribe", path, file, "--srt").out
    assert subtitles.startswith("1\n00:00:00,")
    assert subtitles.count(" --> ") == len(data["segments"])
    for arguments, message in [
        (("transcribe", path, tmp_path / "absent.wav"), "Cannot read"),
        (("transcribe", path, file, "--language", "de"), "Leave out language"),
        (("generate", path, "Hello"), "pippin transcribe"),
    ]:
        outcome = cli(*arguments)
        assert outcome.status == 2
        assert message in outcome.err


@pytest.mark.sweep
def test_for_the_neural_engine_compressed_on_the_users_recordings(tmp_path):
    source = ctc_checkpoint(tmp_path / "source", "wav2vec2-bert")
    files = [write_sound(tmp_path / f"{n}.wav", SPEECH[: n * RATE]) for n in (3, 12)]
    report = pippin.convert(
        tmp_path / "source",
        path=tmp_path / "ctc",
        layout="ane",
        compress="int8",
        calibration=files,
        samples=files[0],
    )
    assert report.compute_units == "cpu_and_ne"
    assert report.compression.calibrated_on == "2 of the inputs given"
    formats = {each.name: each.format for each in report.compression.weights}
    assert {form for name, form in formats.items() if "front_end" in name} == {"none"}
    transcript = pippin.load_lm(report.path).transcribe(SPEECH[: 23 * RATE])
    assert 22 < transcript.segments[-1].end <= 23
    assert len(transcript.text) == pytest.approx(len(text_of(source, SPEECH[: 23 * RATE])), rel=0.1)


def test_a_checkpoint_without_its_feature_extractor(tmp_path):
    ctc_checkpoint(tmp_path / "source")
    (tmp_path / "source" / "preprocessor_config.json").unlink()
    with pytest.raises(PippinError, match="no preprocessor_config"):
        pippin.convert(tmp_path / "source", path=tmp_path / "ctc")


@pytest.mark.hub
@pytest.mark.sweep
def test_wav2vec2_base(tmp_path):
    name = "facebook/wav2vec2-base-960h"
    source = pretrained(name, tf.AutoModelForCTC)
    samples = read_audio(speak("The old bridge will be replaced next year.", tmp_path / "a.wav"))
    model = pippin.load_lm(pippin.convert(name, path=tmp_path / "ctc").path)
    for level in (1, 0.03):
        assert model.generate(audio=samples * level) == text_of(source, samples * level)
