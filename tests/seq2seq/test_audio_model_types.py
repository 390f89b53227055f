"""Each type of audio language model is right, or is refused with its true cause."""

import numpy as np
import pytest
import transformers as tf

import pippin
from pippin.verification.speech import passage_clip
from tests.seq2seq.audio_model_types import CONVERTED, NEED_TORCHAUDIO, REFUSED
from tests.support.audio_types import (
    extractor_of,
    generated,
    source_inputs,
    step_errors,
    tiny_audio_pair,
)
from tests.support.vision import converted


def case(model_type):
    return pytest.param(model_type, id=model_type + "-torchaudio" * (model_type in NEED_TORCHAUDIO))


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", [*map(case, CONVERTED)])
def test_converts(model_type, tmp_path):
    model, processor = tiny_audio_pair(model_type)
    rate = extractor_of(processor).sampling_rate
    short, long = (passage_clip(rate, round(x * rate), 4)[1] for x in (0.7, 2.2))
    options = {"context": 512, "sizes": {"seconds": [1, 3]}}
    lm = converted(model, processor, tmp_path, precision="float32", **options)
    for clip, seconds in ((short, 1), (long, 3)):
        assert step_errors(lm, model, processor, [clip], [seconds]).max() < 0.01
    reply = lm.stream("Why?", 8, audio=long, do_sample=False)
    assert [*reply.token_ids()] == generated(model, source_inputs(processor, "Why?", [long], [3]))

    options |= {"sizes": {"seconds": [3]}, "layout": "ane"}
    lm = converted(model, processor, tmp_path, verify=False, **options)
    assert np.median(step_errors(lm, model, processor, [long], [3])) < 0.02


@pytest.mark.parametrize("model_type", REFUSED)
def test_is_refused(model_type, tmp_path):
    tf.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(pippin.Refused, match=REFUSED[model_type][1]):
        pippin.convert(str(tmp_path), path=tmp_path / "refused.mlpackage")
