import json

import numpy as np
import PIL.Image
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers as tf
from transformers.exporters import AutoHfExporter, ExportedModel

import pippin
from pippin.conversion.options import Options
from pippin.conversion.pretrained import vision
from pippin.exporter import CoreMLConfig
from pippin.package.reader import read
from pippin.sources.checkpoint import Checkpoint
from tests.support.apple import read_back
from tests.support.compare import assert_same
from tests.support.language import edit_json
from tests.support.zoo import ZOO, randomize

TEXTS = ["is it ripe ?", "it is an apple , grown from a seed ."]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *dict.fromkeys(" ".join(TEXTS).split())]


def tokenizer(**options):
    return tf.BertTokenizer({word: index for index, word in enumerate(WORDS)}, **options)


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def photo(side):
    random = np.random.default_rng(1)
    coarse = PIL.Image.fromarray(random.integers(256, size=(6, 6, 3), dtype=np.uint8))
    return coarse.resize((side, side))


def converted(cli, source, path):
    outcome = cli("convert", source, "-o", path)
    assert outcome.status == 0, outcome.err
    read_back(path)
    return pippin.load(path)


@pytest.mark.parametrize("name", ["vit", "mobilevit"])
def test_an_image_classifier_has_its_preprocessing_and_labels(cli, tmp_path, path, name):
    model, _ = ZOO[name].build()
    side = model.config.image_size
    if name == "vit":
        processor = tf.ViTImageProcessorPil(
            size={"height": side, "width": side},
            image_mean=[0.2, 0.4, 0.6],
            image_std=[0.3, 0.4, 0.5],
        )
    else:
        processor = tf.MobileViTImageProcessorPil(size={"shortest_edge": side}, crop_size=side)
    package = converted(cli, saved(tmp_path / name, model, processor), path)

    expected = model(**processor(images=photo(side), return_tensors="pt")).logits.softmax(-1)[0]
    probabilities = package.predict({"pixel_values": photo(side)})["classLabel_probs"]
    assert [probabilities[f"LABEL_{i}"] for i in range(10)] == pytest.approx(
        expected.tolist(), abs=5e-3
    )


def image_input(processor, monkeypatch, tmp_path):
    monkeypatch.setattr(Checkpoint, "load", lambda *_: processor)
    (tmp_path / "config.json").write_text("{}")
    _, options = vision._image_input(Checkpoint(tmp_path), Options())
    return options.images["pixel_values"]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"do_normalize": False}),
        ("ViT", {"do_rescale": False, "image_mean": [120, 110, 100], "image_std": [50, 60, 70]}),
        ("ViT", {"do_rescale": False, "do_normalize": False}),
        ("MobileViT", {"do_flip_channel_order": True}),
        (
            "EfficientNet",
            {"rescale_offset": True, "rescale_factor": 1 / 127.5, "include_top": True},
        ),
    ],
)
def test_the_scaling_is_the_image_processors(kind, settings, monkeypatch, tmp_path):
    processor = getattr(tf, f"{kind}ImageProcessorPil")(**settings)
    image = image_input(processor, monkeypatch, tmp_path)
    pixels = np.asarray(photo(32)).transpose(2, 0, 1)[:: -1 if image.color == "BGR" else 1]
    expected = processor(photo(32), do_resize=False, do_center_crop=False).pixel_values[0]
    scale, bias = image.scale_and_bias()
    actual = pixels * scale + bias
    np.testing.assert_allclose(actual[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    "more",
    [lambda x: x**2, lambda x: x.flip(-1), lambda x: 2 * x - x.mean((2, 3), keepdim=True)],
)
def test_an_image_processor_that_does_more_is_refused(more, monkeypatch, tmp_path):
    def processor(**call):
        plain = tf.ViTImageProcessorPil(do_normalize=False)(**call)
        return {"pixel_values": more(plain.pixel_values)}

    with pytest.raises(pippin.PippinError, match="does more than resize"):
        image_input(processor, monkeypatch, tmp_path)


def test_an_image_processor_that_needs_more_is_refused(monkeypatch, tmp_path):
    with pytest.raises(pippin.PippinError, match="does more than resize"):
        image_input(tf.VitPoseImageProcessorPil(), monkeypatch, tmp_path)


def encoder(name):
    model, _ = ZOO[name].build()
    if name == "t5":
        return tf.T5EncoderModel(model.config).eval()
    model.pooler = None  # Many checkpoints leave it out.
    return model


def saved_embedder(parent, model, mode="mean_tokens", words=None):
    folder = saved(parent / "embedder", model, words or tokenizer())
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    steps = [
        {"path": where, "type": f"sentence_transformers.models.{kind}"}
        for where, kind in kinds.items()
    ]
    (folder / "modules.json").write_text(json.dumps(steps))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{mode}": True}))
    return folder


def test_an_embedder_has_the_settings_of_sentence_transformers(tmp_path, path):
    words = tokenizer(do_lower_case=False, model_max_length=6)
    words(TEXTS, truncation=True, padding="max_length", max_length=4)  # Saving keeps these.
    folder = saved_embedder(tmp_path, encoder("bert"), words=words)
    edit_json(folder / "sentence_bert_config.json", max_seq_length=9, do_lower_case=True)
    edit_json(folder / "config_sentence_transformers.json", truncate_dim=5)
    pippin.convert(folder, path=path, verify=False)

    carried = tokenizers.Tokenizer.from_buffer(read(path).attachments["tokenizer/tokenizer.json"])
    expected = tokenizer()(TEXTS, truncation=True, padding=True, max_length=9, return_tensors="pt")
    encoded = carried.encode_batch([text.upper() for text in TEXTS])
    assert [each.ids for each in encoded] == expected.input_ids.tolist()
    assert pippin.load(path)(**expected)["embedding"].shape == (2, 5)


@pytest.mark.parametrize(
    ("file", "name", "value"),
    [
        ("config_sentence_transformers.json", "default_prompt_name", "query"),
        ("1_Pooling/config.json", "include_prompt", False),
        ("sentence_bert_config.json", "tokenizer_args", {"padding_side": "left"}),
    ],
)
def test_a_setting_that_an_embedder_cannot_follow_is_named(tmp_path, file, name, value):
    folder = saved_embedder(tmp_path, encoder("bert"))
    edit_json(folder / "config_sentence_transformers.json", prompts={"query": "it is "})
    edit_json(folder / file, **{name: value})
    with pytest.raises(pippin.PippinError, match=name):
        pippin.explain(folder)


@pytest.mark.parametrize(
    ("name", "mode"),
    [("t5", "mean_tokens"), ("bert", "cls_token"), ("bert", "max_tokens"), ("bert", "lasttoken")],
)
def test_an_embedder_pools_and_normalizes(cli, tmp_path, path, name, mode):
    model = encoder(name)
    folder = saved_embedder(tmp_path, model, mode)
    package = converted(cli, folder, path)

    embeddings = package(**tokenizer()(TEXTS, padding=True, return_tensors="pt"))["embedding"]
    for text, embedding in zip(TEXTS, embeddings, strict=True):
        states = model(**tokenizer()(text, return_tensors="pt"))[0][0]
        pooled = {
            "mean_tokens": states.mean(0),
            "cls_token": states[0],
            "max_tokens": states.amax(0),
            "lasttoken": states[-1],
        }[mode]
        assert_same(embedding, pooled / pooled.norm(), 1e-2)
    assert "tokenizer/tokenizer.json" in read(path).attachments


@pytest.mark.parametrize(
    ("name", "problem"), [("bert", None), ("bert", "multi_label_classification"), ("bart", None)]
)
def test_a_text_classifier_has_its_labels(cli, tmp_path, path, name, problem):
    config = ZOO[name].build()[0].config
    config.eos_token_id = WORDS.index("[SEP]")
    config.id2label, config.problem_type = {0: "sour", 1: "sweet"}, problem
    torch.manual_seed(0)
    model = tf.AutoModelForSequenceClassification.from_config(config).eval()
    randomize(model, {})
    package = converted(cli, saved(tmp_path / "classifier", model, tokenizer()), path)

    inputs = dict(tokenizer()(TEXTS[0], return_tensors="pt"))
    logits = model(**inputs).logits[0]
    sweet = (logits.sigmoid() if problem else logits.softmax(0))[1].item()
    assert package.predict(inputs)["classLabel_probs"]["sweet"] == pytest.approx(sweet, abs=5e-3)


def test_a_dual_encoder_gets_an_entry_point_for_each_side(cli, tmp_path, path):
    model, _ = ZOO["siglip"].build()
    processor = tf.SiglipImageProcessorPil(size={"height": 32, "width": 32})
    words = tokenizer(model_input_names=["input_ids"])
    package = converted(cli, saved(tmp_path / "dual", model, processor, words), path)

    image = processor(images=photo(32), return_tensors="pt")
    text = words(TEXTS[0], padding="max_length", max_length=64, return_tensors="pt")
    expected = model(**image, **text)
    assert_same(package.entry("image")(**image), expected.image_embeds, 1e-2)
    assert_same(package.entry("text")(**text), expected.text_embeds, 1e-2)


def test_a_model_with_no_default_interface_says_what_to_pass(cli, tmp_path, path):
    model, inputs = ZOO["t5"].build()
    outcome = cli("convert", saved(tmp_path / "t5", tf.T5Model(model.config)), "-o", path)

    assert outcome.status == 2
    assert "give an example call" in outcome.err
    assert pippin.convert(tmp_path / "t5", kwargs=inputs, path=path).verification.matches


def test_transformers_exports_saves_and_reloads_through_pippin(tmp_path):
    model, inputs = ZOO["distilbert"].build()
    config = CoreMLConfig(precision="float32")
    AutoHfExporter.from_config(config).export(model, inputs, config).save_pretrained(tmp_path)

    read_back(tmp_path / "model.mlpackage")
    assert_same(ExportedModel.from_pretrained(tmp_path)(**inputs), model(**inputs), 1e-4)

    model.get_input_embeddings().weight.data.neg_()
    AutoHfExporter.from_config(config).export(model, inputs, config).save_pretrained(tmp_path)
    ExportedModel.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert_same(ExportedModel.from_pretrained(tmp_path)(**inputs), model(**inputs), 1e-4)


def test_transformers_exports_for_generation(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    model = tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)).eval()
    config, ids = CoreMLConfig(), torch.tensor([[5, 6, 7]])
    exporter = AutoHfExporter.from_config(config)
    exporter.export_for_generation(model, {"input_ids": ids}, config).save_pretrained(tmp_path)

    exported = ExportedModel.from_pretrained(tmp_path)
    assert_same(exported(input_ids=ids).logits, model(ids).logits, 1e-2)
    with pytest.raises(pippin.PippinError, match="no padding"):
        exported(input_ids=ids, attention_mask=torch.tensor([[0, 1, 1]]))


@pytest.mark.hub
@pytest.mark.sweep
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "microsoft/resnet-50",
        "timm/resnet18.a1_in1k",
        "google/vit-base-patch16-224",
        "facebook/dinov2-small",
        "facebook/detr-resnet-50",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "openai/whisper-tiny",
        "google-t5/t5-small",
    ],
)
def test_real_checkpoints_verify(name, path):
    if name.startswith(("timm", "facebook/detr")):
        pytest.importorskip("timm")
    example = None
    if "whisper" in name:
        seconds = np.linspace(0, 5, 80_000)
        chirp = np.sin(600 * seconds**2) * np.sin(3 * seconds) ** 2
        features = tf.AutoFeatureExtractor.from_pretrained(name)(
            chirp, sampling_rate=16_000, return_tensors="pt"
        )
        example = {
            **features,
            "decoder_input_ids": torch.tensor([[50258, 50259, 50359, 50363]]),
            "use_cache": False,
        }
    elif "t5" in name:
        text = tf.AutoTokenizer.from_pretrained(name)(
            "translate English to German: The apple is ripe.", return_tensors="pt"
        )
        example = {
            **text,
            "decoder_input_ids": torch.tensor([[0, 660, 27519, 229]]),
            "use_cache": False,
        }
    report = pippin.convert(name, kwargs=example, path=path)
    read_back(path)

    assert report.verification.matches
    assert report.kept_in_float32 != ["everything"]


def without_weight(folder, name):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    del weights[name]
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_a_checkpoint_may_lack_only_weights_that_go_unused(tmp_path, path):
    model, inputs = ZOO["wav2vec2"].build()
    names = list(model.state_dict())
    (for_training,) = (name for name in names if "masked_spec_embed" in name)
    folder = without_weight(saved(tmp_path / "speech", model), for_training)
    assert pippin.convert(folder, kwargs=inputs, path=path).verification.matches
    with pytest.raises(pippin.PippinError, match=f"lacks the weight {names[-1]}"):
        pippin.convert(without_weight(folder, names[-1]), kwargs=inputs, path=path)


@pytest.mark.parametrize("name", ["vit", "bert"])
def test_a_default_interface_names_a_missing_weight(tmp_path, path, name):
    model, _ = ZOO[name].build()
    processor = tf.ViTImageProcessorPil(size={"height": 32, "width": 32})
    folder = saved(tmp_path / name, model, processor if name == "vit" else tokenizer())
    lost = next(key for key in model.state_dict() if "embeddings" in key)
    with pytest.raises(pippin.PippinError, match=f"lacks the weight {lost}"):
        pippin.convert(without_weight(folder, lost), path=path)


def test_a_missing_weight_may_feed_a_result_that_is_dropped(tmp_path, path):
    config = tf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        ZOO["vit"].build()[0].config, ZOO["gpt2"].build()[0].config
    )
    model = tf.VisionEncoderDecoderModel(config).eval()
    folder = without_weight(saved(tmp_path / "captions", model), "encoder.pooler.dense.weight")
    pixels = ZOO["vit"].build()[1]["pixel_values"][:1]
    call = {"pixel_values": pixels, "decoder_input_ids": torch.tensor([[1, 2]]), "use_cache": False}
    assert pippin.convert(folder, kwargs=call, path=path).verification.matches


def test_verify_fails_swapped_labels_and_other_image_scaling(cli, tmp_path, path):
    def checkpoint(name, labels, mean):
        model, _ = ZOO["vit"].build()
        model.config.id2label = dict(enumerate(labels))
        size = dict.fromkeys(("height", "width"), model.config.image_size)
        return saved(tmp_path / name, model, tf.ViTImageProcessorPil(size=size, image_mean=mean))

    source = checkpoint("source", "abcdefghij", 0.5)
    pippin.convert(source, path=path)
    assert "black" in pippin.verify(path, source).inputs
    with pytest.raises(pippin.Mismatch, match="Class 0 is 'a' in the package, and 'b'"):
        pippin.verify(path, checkpoint("swapped", "bacdefghij", 0.5))
    with pytest.raises(pippin.Mismatch, match="scales the pixels"):
        pippin.verify(path, checkpoint("darker", "abcdefghij", 0.4))
