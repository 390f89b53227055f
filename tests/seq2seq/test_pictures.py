"""Encoder-decoders that read a picture, by the processor that the package carries."""

import numpy as np
import pytest
from PIL import Image

import pippin
from tests.support.language import converted
from tests.support.seq2seq_types import decoding_errors, picture_pair

PHOTO = Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 200, 3), dtype=np.uint8))


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    model, processor = picture_pair("vision-encoder-decoder")
    folder = tmp_path_factory.mktemp("reader")
    for each in (model, processor):
        each.save_pretrained(folder / "source")
    PHOTO.save(folder / "photo.png")
    pippin.convert(folder / "source", path=folder / "ocr.mlpackage", context=64)
    return model, processor, folder


@pytest.mark.parametrize("start", ["", "ab"])
def test_the_text_is_that_of_transformers(reader, start):
    model, processor, folder = reader
    ids = processor.tokenizer([start], return_tensors="pt").input_ids
    given = {"decoder_input_ids": ids} if start else {}
    pixels = processor(images=PHOTO, return_tensors="pt").pixel_values
    expected = model.generate(pixels, max_new_tokens=8, **given)[0, 1 + len(start) :].tolist()
    reply = pippin.load_lm(folder / "ocr.mlpackage").stream(start, 8, images=[PHOTO])
    assert list(reply.token_ids()) == expected


def test_the_command_needs_a_picture_and_no_prompt(reader, cli):
    package, photo = reader[2] / "ocr.mlpackage", reader[2] / "photo.png"
    outcome = cli("generate", package, "--image", photo, "-n", 6, "--json")
    assert outcome.status == 0, outcome.err
    text = outcome.json["text"]
    assert text == pippin.load_lm(package).generate(images=photo, max_new_tokens=6)
    with pytest.raises(pippin.PippinError, match="reads one picture, and was given 0"):
        pippin.load_lm(package).generate("Hello")


def test_pictures_verify_and_calibrate(reader, tmp_path):
    package, photo = reader[2] / "ocr.mlpackage", reader[2] / "photo.png"
    assert "the samples" in pippin.verify(package, reader[2] / "source", samples=[photo]).inputs
    report = pippin.compress(package, tmp_path / "small.mlpackage", "int8", calibration=[photo])
    assert report.compression.calibrated_on == "the sources given"


def test_an_encoder_that_reads_the_prompt_too(tmp_path):
    model, processor = picture_pair("florence2")
    package = converted(model, tmp_path, processor=processor, context=64)
    source = processor(text="<CAPTION>", images=PHOTO, return_tensors="pt")
    errors = decoding_errors(package, model, package.prepared(PHOTO, "<CAPTION>"), source)
    assert errors.max() < 0.01
