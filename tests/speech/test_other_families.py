"""Encoder-decoders other than Whisper take samples too."""

import numpy as np
import pytest
import torch
import transformers as tf

import pippin
from pippin import PippinError
from pippin.verification.speech import spoken_passage
from tests.support.seq2seq_types import tiny_seq2seq
from tests.support.sound import RATE
from tests.support.speech import letter_tokenizer

SPEECH = spoken_passage(RATE)[5000:]
# The extractor, and a size of source that is about a second.
FAMILIES = {
    "moonshine": (tf.Wav2Vec2FeatureExtractor(do_normalize=False), RATE),
    "speech_to_text": (tf.Speech2TextFeatureExtractor(), 100),
    "speech-encoder-decoder": (tf.Wav2Vec2FeatureExtractor(), RATE),
    "speecht5": (tf.SpeechT5FeatureExtractor(), RATE),
    "canary": (tf.ParakeetFeatureExtractor(128), 100),
    "seamless_m4t_v2": (tf.SeamlessM4TFeatureExtractor(), 50),
}


def converted(folder, family, extractor, size):
    model = tiny_seq2seq(family, "speech")
    tokenizer = letter_tokenizer(model.config.get_text_config(decoder=True).vocab_size)
    for each in (model, extractor, tokenizer):
        each.save_pretrained(folder / "source")
    options = {"sizes": {"source": [size, 2 * size]}, "context": 24, "precision": "float32"}
    return model, pippin.convert(folder / "source", path=folder / "speech", **options)


@pytest.mark.parametrize(
    "family",
    [x if x == "speech_to_text" else pytest.param(x, marks=pytest.mark.sweep) for x in FAMILIES],
)
def test_from_samples_to_text(tmp_path, family):
    extractor, size = FAMILIES[family]
    model, report = converted(tmp_path, family, extractor, size)
    assert "quiet speech" in report.verification.inputs
    package = pippin.load_lm(report.path)
    for samples in (SPEECH[:12_080], SPEECH[:24_080] * 0.03):
        features = extractor(samples, sampling_rate=RATE, return_tensors="pt")
        name = extractor.model_input_names[0]
        (actual,) = package.source_inputs(samples).values()
        frames = int(features.get("attention_mask", torch.ones(len(samples))).sum())
        torch.testing.assert_close(actual, features[name][:, :frames], atol=5e-3, rtol=0)
        inputs = package.driver.padded({name: features[name][:, :frames]})[1]
        with torch.no_grad():
            expected = model(**inputs, decoder_input_ids=torch.tensor([[1, 5, 6]])).logits[0]
        np.testing.assert_allclose(package.logits([1, 5, 6], source=samples), expected, atol=0.02)

    loud = np.random.default_rng(0).standard_normal(5 * RATE, np.float32) / 10
    loud[27_000:30_400] = 0
    first, *others = package.transcribe(loud, min_new_tokens=3).segments
    assert 27_000 < first.end * RATE < 30_400
    assert (others[0].start, others[-1].end) == (first.end, 5)
    assert package.transcribe(SPEECH[:10]).duration == 10 / RATE
    with pytest.raises(PippinError, match="Only Whisper"):
        package.transcribe(loud, language="de")


@pytest.mark.sweep
def test_with_an_extractor_that_cannot_be_rebuilt_it_takes_features(tmp_path, caplog):
    extractor = tf.Speech2TextFeatureExtractor(normalize_vars=False)
    _, report = converted(tmp_path, "speech_to_text", extractor, 8)
    assert "features" not in report.functions
    assert "takes input_features, and not samples" in caplog.text
