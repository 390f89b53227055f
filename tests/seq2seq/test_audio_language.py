"""Audio language models, from tiny ones with their real processors."""

import importlib.util
import json

import numpy as np
import pytest
import transformers as tf

import pippin
from pippin.cli.output import printable
from pippin.generation.processor import feature_extractor
from pippin.runtime.audio import read_audio
from pippin.verification.speech import passage_clip
from tests.support.audio_types import (
    PLAIN_TEMPLATE,
    generated,
    source_inputs,
    step_errors,
    tiny_audio_pair,
)
from tests.support.sound import write_sound
from tests.support.vision import converted, converted_from_folder, picture

RATE = 16_000
SHORT, LONG, TOO_LONG = (passage_clip(RATE, round(x * RATE), 3)[1] for x in (0.6, 1.7, 5))
QUICK = {"precision": "float32", "verify": False, "context": 128}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    options = {"sizes": {"seconds": [1, 2]}, "precision": "float32", "samples": SHORT}
    folder = tmp_path_factory.mktemp("audio")
    return converted_from_folder(*tiny_audio_pair("qwen3_asr"), folder, context=128, **options)


@pytest.fixture(scope="module")
def lm(saved):
    return pippin.load_lm(saved[2], backend="portable")


def test_each_recording_is_padded_to_the_shortest_duration(saved, lm):
    model, processor, _, report = saved
    assert "synthetic speech" in str(report)
    assert "audio=" in report.usage
    assert step_errors(lm, model, processor, [LONG], [2]).max() < 0.005
    expected = generated(model, source_inputs(processor, "Why?", [SHORT], [1]))
    assert [*lm.stream("Why?", 8, audio=SHORT).token_ids()] == expected
    assert [*lm.chat().stream("Why?", 8, audio=[SHORT]).token_ids()] == expected


def test_with_no_prompt_it_makes_the_processors_request(saved, lm):
    model, processor, *_ = saved
    inputs = processor.apply_transcription_request(np.pad(LONG, (0, 2 * RATE - len(LONG))))
    assert [*lm.stream(audio=LONG, max_new_tokens=8).token_ids()] == generated(model, inputs)


def test_the_commands_take_a_file(saved, lm, tmp_path, cli):
    short, long = tmp_path / "short.wav", tmp_path / "long.wav"
    write_sound(short, LONG, RATE)
    said = cli("generate", saved[2], "Why?", "--audio", short, "-n", "6").out
    assert said == printable(lm.generate("Why?", 6, audio=read_audio(short))) + "\n"

    write_sound(long, TOO_LONG, RATE)
    segments = json.loads(cli("transcribe", saved[2], long, "--json").out)["segments"]
    assert [segments[0]["start"], segments[-1]["end"]] == [0, 5]
    first = read_audio(long)[: round(segments[0]["end"] * RATE)]
    assert segments[0]["text"] == lm.generate(audio=first, max_new_tokens=None).strip()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"audio": TOO_LONG}, "longer than the 2 seconds.*pippin transcribe"),
        ({"audio": "absent.wav"}, "Cannot read"),
        ({"audio": np.zeros(0, np.float32)}, "empty"),
        ({"images": picture(8, 8)}, "takes no images"),
    ],
)
def test_bad_input_is_explained(lm, given, message):
    with pytest.raises(pippin.PippinError, match=message):
        lm.generate("Why?", **given)


def test_a_template_that_takes_only_strings_is_given_the_placeholder(tmp_path):
    model, processor = tiny_audio_pair("omniasr")
    processor.chat_template = PLAIN_TEMPLATE
    lm = converted(model, processor, tmp_path, sizes={"seconds": [1]}, **QUICK)
    assert step_errors(lm, model, processor, [SHORT], [1]).max() < 0.005


@pytest.mark.sweep
@pytest.mark.parametrize(("model_type", "encoders"), [("qwen2_audio", 2), ("voxtral", 1)])
def test_a_prompt_may_have_several_recordings(model_type, encoders, tmp_path):
    model, processor = tiny_audio_pair(model_type)
    options = QUICK | {"context": 1024, "sizes": {"seconds": [1, 2]}}
    lm = converted(model, processor, tmp_path, **options)
    assert len(lm.media.about.encoders) == encoders
    assert step_errors(lm, model, processor, [LONG, SHORT], [2, 1]).max() < 0.005


def test_with_no_processor_it_converts_only_for_text(tmp_path):
    model, path = tiny_audio_pair("qwen3_asr")[0], tmp_path / "text.mlpackage"
    with pytest.raises(pippin.PippinError, match=r"no processor.*text_only"):
        pippin.convert(model, path=path)
    pippin.convert(model, path=path, text_only=True, context=16)
    with pytest.raises(pippin.PippinError, match="takes no audio"):
        pippin.load_lm(path).generate([1, 2], audio=SHORT)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [({"seconds": [40]}, "drops the end"), ({"width": [8]}, "only size is seconds")],
)
def test_sizes_that_it_cannot_take_are_refused(sizes, message, tmp_path):
    with pytest.raises(pippin.PippinError, match=message):
        converted(*tiny_audio_pair("qwen2_audio"), tmp_path, sizes=sizes)


def test_a_setting_that_transformers_does_not_save_is_refused(tmp_path):
    model, processor = tiny_audio_pair("qwen2_audio")
    processor.feature_extractor = tf.WhisperFeatureExtractor(128)
    processor.feature_extractor.n_samples = RATE
    with pytest.raises(pippin.PippinError, match=r"does not restore.*n_samples"):
        converted(model, processor, tmp_path)


@pytest.mark.skipif(bool(importlib.util.find_spec("torchaudio")), reason="it is installed")
@pytest.mark.parametrize("name", ["GraniteSpeech", "FunAsrNano"])
def test_a_missing_library_is_named(name):
    with pytest.raises(pippin.PippinError, match="needs torchaudio"):
        feature_extractor(f"{name}FeatureExtractor")


@pytest.mark.sweep
def test_compresses_on_speech_for_the_neural_engine(tmp_path):
    model, processor = tiny_audio_pair("qwen3_asr")
    options = {"layout": "ane", "context": 512, "compress": "int8"}
    path = tmp_path / "small.mlpackage"
    report = pippin.convert(model, processor=processor, path=path, **options)
    assert "a reply about synthetic speech" in str(report)
    lm = pippin.load_lm(path, backend="portable")
    assert np.median(step_errors(lm, model, processor, [TOO_LONG], [8])) < 0.05
    assert pippin.verify(path, model).matches
