"""Converted front ends against transformers' feature extractors."""

import numpy as np
import pytest
import torch
import transformers as tf

import pippin
from pippin.recipes.front_ends import front_end
from pippin.verification.speech import spoken_passage
from tests.support.sound import RATE

SPEECH = spoken_passage(RATE)[: 3 * RATE + 80]
EXTRACTORS = {
    "whisper": tf.WhisperFeatureExtractor(chunk_length=4),
    "whisper-v3": tf.WhisperFeatureExtractor(128, chunk_length=4),
    "wav2vec2": tf.Wav2Vec2FeatureExtractor(),
    "moonshine": tf.Wav2Vec2FeatureExtractor(do_normalize=False),
    "speech-to-text": tf.Speech2TextFeatureExtractor(),
    "seamless": tf.SeamlessM4TFeatureExtractor(),
    "parakeet": tf.ParakeetFeatureExtractor(),
}


@pytest.mark.parametrize("name", EXTRACTORS)
def test_loud_quiet_and_silent(tmp_path, name):
    extractor = EXTRACTORS[name]
    module = front_end(extractor)
    speech = np.pad(SPEECH, (0, (module.length or len(SPEECH)) - len(SPEECH)))
    example = torch.tensor(speech)[None]
    package = pippin.load(pippin.convert(module, example, path=tmp_path / "a", verify=False).path)
    # Near silence, those that standardize each band only magnify their own rounding.
    for level in (1, 0.03, *([1e-4, 0] if name.startswith(("whisper", "wav2vec2")) else [])):
        expected = extractor(speech * level, sampling_rate=RATE, return_tensors="np")[
            module.feature
        ]
        (actual,) = package.predict({"audio": speech[None] * level}).values()
        masked = name in ("parakeet", "seamless")
        assert expected.shape[1] - actual.shape[1] == masked
        np.testing.assert_allclose(actual, expected[:, : actual.shape[1]], atol=5e-3)


@pytest.mark.parametrize(
    "extractor",
    [tf.ASTFeatureExtractor(), tf.Speech2TextFeatureExtractor(normalize_vars=False)],
    ids=["unknown", "unusual"],
)
def test_what_cannot_be_rebuilt_is_refused(extractor):
    with pytest.raises(pippin.PippinError, match=type(extractor).__name__):
        front_end(extractor)
