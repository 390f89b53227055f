"""`pippin run` with text and sound."""

import copy

import numpy as np
import pytest
import torch
import transformers as tf

import pippin
from pippin.runtime.audio import read_audio
from pippin.verification.speech import spoken_passage
from tests.support.language import byte_tokenizer, converted, reference_logits, tiny
from tests.support.sound import RATE, write_sound
from tests.support.speech import ctc_checkpoint
from tests.support.zoo import randomize

TEXT = "Is it a ripe apple?"
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "is", "it", "a", "ri", "##pe", "apple", "?"]
TOKENIZER = tf.BertTokenizer({word: index for index, word in enumerate(WORDS)})
LABELS = ["O", "B-FRUIT", "I-FRUIT"]


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 24}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": len(WORDS)}
    model = tf.BertForTokenClassification(tf.BertConfig(id2label=dict(enumerate(LABELS)), **sizes))
    randomize(model.eval(), {})
    folder = tmp_path_factory.mktemp("tagger")
    for part in (model, TOKENIZER):
        part.save_pretrained(folder / "source")
    report = pippin.convert(folder / "source", path=folder / "tagger", precision="float32")
    return model, folder / "source", report.path


def labels_of(model, *segments):
    call = TOKENIZER(*segments, return_tensors="pt")
    classes = model(**call).logits[0].argmax(-1)
    return [LABELS[c] for c, part in zip(classes, call.sequence_ids(), strict=True) if part == 0]


def test_a_token_classifier_labels_text(tagger, cli, tmp_path):
    model, _, path = tagger
    assert pippin.load(path).token_labels == LABELS
    (file := tmp_path / "text.txt").write_text(TEXT, "utf-8-sig")
    for given in ([TEXT], [file], ["--text", TEXT]):
        (tokens,) = cli("run", path, *given, "--json").json["tokens"]
        assert [each["text"] for each in tokens] == ["Is", "it", "a", "ri", "pe", "apple", "?"]
        assert [each["label"] for each in tokens] == labels_of(model, TEXT)
    assert ["apple", labels_of(model, TEXT)[5]] in [
        line.split()[:2] for line in cli("run", path, TEXT).out.splitlines()
    ]


def test_several_texts_are_a_batch(tagger, cli):
    model, _, path = tagger
    found = cli("run", path, "a=apple", TEXT, "--json").json["tokens"]
    expected = [labels_of(model, text) for text in ("a=apple", TEXT)]
    assert [[each["label"] for each in tokens] for tokens in found] == expected


def test_a_pair_is_padded_to_a_listed_length(tagger, cli, tmp_path):
    model, source, _ = tagger
    sizes, labels = {"length": [8, 16, 20]}, ["no", "start", "more"]
    path = pippin.convert(source, path=tmp_path / "listed", sizes=sizes, labels=labels).path
    assert pippin.load(path).token_labels == labels
    cli("run", path, TEXT, "--pair", "it is", "-o", tmp_path / "out.npz")
    call = TOKENIZER(TEXT, "it is", padding="max_length", max_length=16, return_tensors="pt")
    logits = np.load(tmp_path / "out.npz")["logits"]
    np.testing.assert_allclose(logits, model(**call).logits.detach(), atol=0.02)
    assert "does not take 2 texts" in cli("run", path, TEXT, TEXT).err
    assert "has 23 tokens, and the package takes 20" in cli("run", path, TEXT * 3).err


def test_text_that_is_cut_or_missing(tagger, cli, caplog):
    path = tagger[2]
    shown = cli("run", path, TEXT * 50)
    assert shown.status == 0
    assert "cut to the model's 24 tokens" in shown.err + caplog.text
    for given, message in (("typo.npy", "Cannot read"), ("", "empty"), ("\udc80", "UTF-8")):
        assert message in cli("run", path, given).err


def test_verify_notices_other_labels(tagger):
    model, source, path = copy.deepcopy(tagger)
    model.config.id2label, model.name_or_path = dict(enumerate(LABELS[::-1])), str(source)
    with pytest.raises(pippin.Mismatch, match="labels"):
        pippin.verify(path, model)


def test_a_language_model_gives_logits(cli, tmp_path):
    model = tiny(vocab_size=259)
    converted(model, tmp_path, tokenizer=byte_tokenizer(), verify=False)
    shown = cli("run", tmp_path / "model", "Hello", "-o", tmp_path / "out.npz", "--json")
    expected = reference_logits(model, byte_tokenizer().encode("Hello"))
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["logits"][0], expected, atol=0.03)
    likeliest = byte_tokenizer().convert_ids_to_tokens(int(expected[-1].argmax()))
    assert next(iter(shown.json["outputs"]["next_token"]["likeliest"])) == likeliest


def test_sound(cli, tmp_path):
    model, extractor, _ = ctc_checkpoint(tmp_path / "source")
    path = pippin.convert(tmp_path / "source", path=tmp_path / "ctc", verify=False).path
    write_sound(file := tmp_path / "talk.wav", spoken_passage(RATE)[:20_000], RATE)
    assert cli("run", path, file, "-o", tmp_path / "out.npz").status == 0
    expected = model(**extractor(read_audio(file), sampling_rate=RATE, return_tensors="pt")).logits
    np.testing.assert_allclose(
        np.load(tmp_path / "out.npz")["logits"], expected.detach(), atol=0.02
    )
    assert "no tokenizer" in cli("run", path, "--text", "Hello there").err
