"""Each type of encoder-decoder in transformers is right, or is refused with its true cause."""

import pytest
import torch

import pippin
from tests.language.model_types import PAGE, rows
from tests.seq2seq.model_types import CONVERTED, REFUSED, TYPES, converted_of, section
from tests.support.language import converted
from tests.support.seq2seq_types import (
    MAPPINGS,
    decoding_errors,
    picture_pair,
    text_source,
    tiny_seq2seq,
)
from tests.support.vision import picture


def sources(package, mapping, processor):
    """What the package is given, and what the model is."""
    if mapping == "seq2seq":
        return [(text_source(length), None) for length in (5, 50)]
    if processor:
        prompt = {"text": "<OCR>"} if package.source_vocabulary else {}
        inputs = processor(images=picture(120, 90, 0), **prompt, return_tensors="pt")
        return [(package.prepared(picture(120, 90, 0), *prompt.values()), inputs)]
    main, *mask = package.driver.source_features()[0]
    values = torch.randn(main.shape, generator=torch.Generator().manual_seed(0))
    if not mask:
        return [({main.name: values}, None)]
    is_heard = torch.arange(main.shape[1])[None] < (length := main.shape[1] * 2 // 3)
    padded = {main.name: values.masked_fill(~is_heard.view(1, -1, *[1] * (values.ndim - 2)), 0)}
    return [({main.name: values[:, :length]}, padded | {"attention_mask": is_heard.long()})]


def test_the_page_is_current_and_three_in_four_convert():
    assert section(rows) in PAGE.read_text("utf-8")
    for mapping in ("seq2seq", "speech"):
        assert len(converted_of(mapping)) >= 0.75 * len(MAPPINGS[mapping])


@pytest.mark.sweep
@pytest.mark.parametrize(("model_type", "mapping"), CONVERTED)
def test_converts(model_type, mapping, tmp_path):
    pair = picture_pair(model_type) if mapping == "image" else None
    model, processor = pair or (tiny_seq2seq(model_type, mapping), None)
    options = {"context": 64, "processor": processor}
    if mapping == "speech" and model_type != "whisper":
        options["sizes"] = {"source": [200 if model.main_input_name == "input_features" else 16000]}
    for layout, limit in (("gpu", 0.01), ("ane", 0.02)):
        package = converted(model, tmp_path, layout=layout, **options)
        for given in sources(package, mapping, processor):
            assert decoding_errors(package, model, *given).max() < limit


@pytest.mark.sweep
@pytest.mark.parametrize(("model_type", "mapping"), [x for x in TYPES if x[0] in REFUSED])
def test_is_refused(model_type, mapping, tmp_path):
    with pytest.raises(pippin.Refused, match=REFUSED[model_type][1]):
        converted(tiny_seq2seq(model_type, mapping), tmp_path, context=64)
