"""Translation models whose tokenizers transformers has only as Python code."""

import io
import json

import pytest
import sentencepiece
import torch
import transformers as tf

import pippin
from pippin.sources.sentencepiece import with_backend
from pippin.verification.prose import passage
from tests.support.seq2seq_types import tiny_seq2seq

TEXTS = ["Where is the station?", "  two  spaces\tand a tab ", "ﬁne ① 苹果 🍎", "", passage()]


def trained(file, text, kind="unigram"):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text.split(". ")),
        model_writer=model,
        vocab_size=200,
        model_type=kind,
        minloglevel=2,
    )
    file.write_bytes(model.getvalue())
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return [pieces.id_to_piece(number) for number in range(3, 200)]


def vocabulary(folder, tokens):
    ids = {token: number for number, token in enumerate(dict.fromkeys(tokens))}
    (folder / "vocab.json").write_text(json.dumps(ids))
    return str(folder / "vocab.json")


def marian(folder):
    source, target = folder / "source.spm", folder / "target.spm"
    pieces = sorted(
        trained(source, passage()) + trained(target, passage()[::-1].replace(".", ". "))
    )
    tokens = ["</s>", "<unk>", ">>deu<<", *pieces, "<pad>"]
    return tf.MarianTokenizer(str(source), str(target), vocabulary(folder, tokens))


def m2m(folder):
    pieces = sorted(trained(folder / "pieces.model", passage(), "bpe"))
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *pieces]
    return tf.M2M100Tokenizer(vocabulary(folder, tokens), str(folder / "pieces.model"), "fr")


@pytest.mark.parametrize("make", [marian, m2m])
def test_the_carried_tokenizer_equals_the_python_one(make, tmp_path):
    python = make(tmp_path)
    carried = with_backend(python)
    assert carried is not python
    for text in [*TEXTS, *([">>deu<< Good morning."] if make is marian else [])]:
        ids = python.encode(text)
        assert carried.encode(text) == ids
        texts = (each.decode(ids, skip_special_tokens=True) for each in (carried, python))
        assert next(texts).strip() == next(texts)


def test_a_marian_checkpoint_translates_as_in_transformers(tmp_path):
    tokenizer = marian(tmp_path)
    pad = tokenizer.pad_token_id
    settings = {"vocab_size": pad + 1, "decoder_vocab_size": pad + 1, "pad_token_id": pad}
    model = tiny_seq2seq("marian", **settings, decoder_start_token_id=pad)
    model.generation_config.update(num_beams=3, bad_words_ids=[[pad]])
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path / "source")
    path, options = tmp_path / "m.mlpackage", {"context": 32, "sizes": {"source": [32]}}
    pippin.convert(tmp_path / "source", path=path, precision="float32", **options)
    with torch.no_grad():
        expected = model.generate(**tokenizer(TEXTS[0], return_tensors="pt"), max_new_tokens=12)
    text = tokenizer.decode(expected[0], skip_special_tokens=True)
    assert text
    assert pippin.load_lm(path).generate(TEXTS[0], 12) == text
