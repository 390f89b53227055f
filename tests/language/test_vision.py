"""Vision-language models, from tiny ones with their real processors."""

import io
import json
import logging
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import pippin
from pippin.cli.output import printable
from pippin.generation.processor import Processor
from pippin.package.media import PROCESSOR_FILE
from tests.support.vision import (
    SIZES,
    converted,
    converted_from_folder,
    picture,
    source_inputs,
    step_errors,
)
from tests.support.vision_types import tiny_pair

EXACT = {"precision": "float32", "verify": False}


def generated(model, processor, question, images):
    inputs = source_inputs(model, processor, question, images)[1]
    with torch.no_grad():
        ids = model.generate(**inputs, max_new_tokens=8, do_sample=False)
    return ids[0, inputs["input_ids"].shape[1] :].tolist()


def new_tokens(stream):
    return list(stream.token_ids())


@pytest.fixture(scope="module")
def tiled(tmp_path_factory):
    """SmolVLM's kind, converted from a folder."""
    return converted_from_folder(
        *tiny_pair("idefics3"), tmp_path_factory.mktemp("tiled"), context=256
    )


@pytest.fixture(scope="module")
def lm(tiled):
    return pippin.load_lm(tiled[2], backend="portable")


def test_one_encoder_takes_the_tiles_of_any_images(tiled, lm):
    model, processor, _, report = tiled
    assert [each.function for each in lm.media.about.encoders] == ["encode_image"]
    assert "a made-up picture" in str(report)
    images = [picture(300, 90), picture(50, 50, seed=1)]
    assert step_errors(lm, model, processor, images).max() < 0.01


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("qwen3_vl", {"sizes": SIZES}), ("gemma3", {}), ("paligemma", {})],
)
def test_generates_as_transformers_does(model_type, options, tmp_path):
    model, processor = tiny_pair(model_type)
    lm = converted(model, processor, tmp_path, context=256, **EXACT, **options)
    images = [picture(112, 84), picture(64, 128, seed=1)][: 1 if model_type == "paligemma" else 2]
    assert step_errors(lm, model, processor, images).max() < 0.005
    reply = lm.stream("Why?", 8, images=images)
    assert new_tokens(reply) == generated(model, processor, "Why?", images)


def test_the_neural_engine_layout_in_parts(tmp_path):
    model, processor = tiny_pair("qwen3_vl")
    options = {"layout": "ane", "parts": 2, "context": 128, "sizes": SIZES[:1]}
    lm = converted(model, processor, tmp_path, **options)
    assert step_errors(lm, model, processor, [picture(112, 84)] * 2).max() < 0.02


def test_an_image_longer_than_a_block_is_read_in_one_call(tmp_path):
    model, processor = tiny_pair("gemma4")
    sizes = [{"width": 96, "height": 96}, {"width": 480, "height": 336}]
    lm = converted(model, processor, tmp_path, context=256, sizes=sizes, **EXACT)
    assert "prefill_block" in [each.name for each in lm.driver.contracts[0].functions]
    images = [picture(480, 336), picture(96, 96)]
    assert step_errors(lm, model, processor, images).max() < 0.005
    with pytest.raises(pippin.PippinError, match="fed together"):
        lm.session().feed(lm.encode("<image>?", images[:1])[:10])


def test_an_image_is_resized_to_the_nearest_shape(tmp_path):
    model, processor = tiny_pair("qwen2_vl")
    lm = converted(model, processor, tmp_path, context=128, sizes=SIZES, **EXACT)
    tall = picture(300, 700)
    fitted = tall.resize((64, 128), Image.Resampling.BICUBIC)
    assert new_tokens(lm.stream("Why?", 8, images=tall)) == generated(
        model, processor, "Why?", [fitted]
    )


def test_a_cache_serves_only_the_same_image(lm):
    first, second = (lm.encode("<image>What?", [picture(60, 60, seed)]) for seed in (0, 1))
    session = lm.session()
    session.feed(first)
    assert session.keep_prefix(lm.encode("<image>What?", [picture(60, 60)])) == len(first)
    kept = session.keep_prefix(second)
    assert kept == next(at for at, x in enumerate(second) if int(x) in lm.media.about.media_tokens)
    np.testing.assert_allclose(session.feed(second[kept:])[-1], lm.logits(second)[-1], atol=0.01)
    assert np.abs(lm.logits(first)[-1] - lm.logits(second)[-1]).max() > 0.05


def test_a_chat_keeps_its_images_and_takes_more(lm, tmp_path):
    picture(60, 60).save(tmp_path / "a.png")
    chat = lm.chat(max_new_tokens=3)
    first = chat.stream("What?", images=[tmp_path / "a.png"])
    "".join(first)
    (tmp_path / "a.png").unlink()
    second = chat.stream("And this?", images=[picture(60, 60, seed=1)])
    text = "".join(second)
    assert second.cached_tokens >= first.prompt_tokens - 1
    assert text == lm.generate(chat.messages[:-1], 3, session=lm.session())


def test_text_alone_still_works(tiled, lm):
    model, processor, _, _ = tiled
    ids = [*range(40, 60), model.config.image_token_id, 70]
    with torch.no_grad():
        expected = model(torch.tensor([ids])).logits[0]
    np.testing.assert_allclose(lm.logits(ids), expected, atol=0.02)
    assert lm.encode_chat([{"role": "user", "content": "Hi"}]) == processor.tokenizer.encode(
        "user: Hi. assistant:"
    )


@pytest.mark.parametrize(
    ("images", "complaint"),
    [
        (["absent.png"], "Cannot read absent.png"),
        ([__file__], "Give an image"),
        (["https://example.invalid/cat.jpg"], "fetches no image"),
        ([np.zeros((4, 4, 3))], "array of uint8"),
        ([picture(60, 60)] * 9, "context is full"),
    ],
)
def test_bad_images_get_one_clear_error(lm, images, complaint):
    with pytest.raises(pippin.PippinError, match=complaint):
        lm.generate("What?", images=images)


def test_a_placeholder_needs_its_image(lm):
    with pytest.raises(pippin.PippinError, match="cannot prepare this prompt"):
        lm.generate("<image><image>What?", images=[picture(60, 60)])


@pytest.mark.parametrize("name", ["pipeline", "AutoProcessor", "os.system", "NoSuchProcessor"])
def test_settings_can_name_only_a_processor_of_transformers(lm, name):
    settings = json.loads(lm.driver.parts[0].package.attachments[PROCESSOR_FILE])
    with pytest.raises(pippin.PippinError, match="transformers has no"):
        Processor.carried(settings | {"processor_class": name}, lm.text)


def test_verifying_again_sees_another_vision_tower(tiled, tmp_path):
    path = tiled[2]
    assert pippin.verify(path, str(path.parent / "source")).matches
    other, _ = tiny_pair("idefics3")
    with torch.no_grad():
        other.model.connector.modality_projection.proj.weight.neg_()
    shutil.copytree(path.parent / "source", tmp_path / "other")
    other.save_pretrained(tmp_path / "other")
    with pytest.raises(pippin.Mismatch, match="picture"):
        pippin.verify(path, str(tmp_path / "other"))


def test_a_causal_model_with_no_processor_converts_for_text(tmp_path, caplog):
    model, processor = tiny_pair("gemma3")
    path = tmp_path / "text.mlpackage"
    with caplog.at_level(logging.WARNING):
        pippin.convert(model, tokenizer=processor.tokenizer, path=path, context=64, verify=False)
    assert "cannot take images" in caplog.text
    lm = pippin.load_lm(path)
    assert list(lm.driver.parts[0].package.functions) == ["main"]
    with pytest.raises(pippin.PippinError, match="takes no images"):
        lm.generate("What?", images=[picture(8, 8)])


def test_another_model_with_no_processor_is_refused(tmp_path):
    model, _ = tiny_pair("llava")
    with pytest.raises(pippin.PippinError, match="processor=, or text_only=True"):
        pippin.convert(model, path=tmp_path / "a.mlpackage")
    pippin.convert(model, path=tmp_path / "a.mlpackage", text_only=True, context=16)


def test_a_checkpoint_in_bfloat16_with_older_files(tmp_path):
    """Its processor also names one for videos, which needs torchvision."""
    model, processor = tiny_pair("qwen2_5_vl")
    model.bfloat16().save_pretrained(tmp_path)
    processor.tokenizer.save_pretrained(tmp_path)
    processor.image_processor.save_pretrained(tmp_path)
    template = {"chat_template": processor.chat_template}
    (tmp_path / "chat_template.json").write_text(json.dumps(template))
    pippin.convert(tmp_path, path=tmp_path / "a.mlpackage", context=128, sizes=SIZES[:1])
    lm = pippin.load_lm(tmp_path / "a.mlpackage", backend="portable")
    expected, _ = tiny_pair("qwen2_5_vl")
    for weight in expected.parameters():
        weight.data = weight.data.bfloat16().float()
    assert step_errors(lm, expected, processor, [picture(112, 84)]).max() < 0.02


def test_compression_takes_and_measures_the_encoder(tiled, tmp_path):
    model, processor, path, _ = tiled
    calibration = [picture(60, 60), picture(70, 50), "Some text to calibrate on."]
    report = pippin.compress(path, tmp_path / "a.mlpackage", "int8", calibration=calibration)
    assert "a reply about the image held out" in str(report)
    lm = pippin.load_lm(tmp_path / "a.mlpackage", backend="portable")
    operations = lm.driver.parts[0].package.functions["encode_image"].block.walk()
    assert any(each.type.startswith("constexpr") for each in operations)
    assert np.median(step_errors(lm, model, processor, [picture(90, 60)])) < 0.05


def test_compression_makes_up_pictures_where_none_is_given(tiled, tmp_path):
    report = pippin.compress(tiled[2], tmp_path / "a.mlpackage", "int8")
    assert "a reply about a made-up picture" in str(report)


def test_a_recording_keeps_its_picture(tiled, tmp_path):
    path, recording = tiled[2], tmp_path / "a.safetensors"
    pippin.verify(path, str(path.parent / "source"), save=recording)
    assert "a made-up picture" in pippin.verify(path, recording).inputs


def test_the_commands_take_images(tiled, lm, tmp_path, cli, monkeypatch):
    picture(60, 60).save(file := tmp_path / "a.jpg")
    expected = lm.generate("What?", 4, images=[file])
    asked = cli("generate", tiled[2], "What?", "--image", file, "-n", 4)
    monkeypatch.setattr("sys.stdin", io.StringIO(f"/image {file}\nWhat?\n"))
    assert asked.out == cli("chat", tiled[2], "-n", 4).out == printable(expected) + "\n"


def test_a_model_that_has_already_run_converts(tmp_path):
    """It then has transformers' hooks for the hidden states of its vision tower."""
    model, processor = tiny_pair("llava")
    images = [picture(70, 60)]
    expected = generated(model, processor, "Why?", images)
    lm = converted(model, processor, tmp_path, context=64, **EXACT)
    assert step_errors(lm, model, processor, images).max() < 0.005
    assert new_tokens(lm.stream("Why?", 8, images=images)) == expected
