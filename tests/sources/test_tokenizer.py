import pytest
import transformers as tf

import pippin
from pippin.generation.text import Text, tokenizer_settings
from pippin.package.reader import read
from pippin.recipes.source import Source
from pippin.sources.checkpoint import Checkpoint
from pippin.sources.tokenizer import tokenizer_files
from tests.support.language import byte_tokenizer, converted, edit_json, tiny

PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c", "d"]


@pytest.fixture
def folder(tmp_path):
    for part in (tiny(vocab_size=259), byte_tokenizer()):
        part.save_pretrained(tmp_path / "checkpoint")
    return tmp_path / "checkpoint"


@pytest.mark.parametrize(
    "settings", [{"split_special_tokens": True}, {"add_bos_token": True, "add_eos_token": True}]
)
def test_its_settings_are_carried(folder, tmp_path, settings):
    edit_json(folder / "tokenizer_config.json", **settings)
    text, expected = "Hi </s>", tf.AutoTokenizer.from_pretrained(folder)
    assert converted(folder, tmp_path, verify=False).text.encode(text) == expected(text).input_ids


@pytest.mark.parametrize(
    ("make", "wanted"),
    [
        (byte_tokenizer, {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}),
        (
            lambda: tf.BertTokenizer(dict(zip(PIECES, range(9), strict=True)), do_lower_case=False),
            {"tokenizer_class": "BertTokenizer", "do_lower_case": False, "unk_token": "[UNK]"},
        ),
        (
            lambda: tf.T5Tokenizer([(each, -1.0) for each in PIECES], extra_ids=0),
            {"tokenizer_class": "XLMRobertaTokenizer", "eos_token": "</s>"},
        ),
    ],
)
def test_swift_transformers_is_told_the_algorithm(make, wanted):
    """Without a class that it knows it throws, and by default it lowercases and cleans up."""
    tokenizer = make()
    settings = tokenizer_settings(tokenizer_files(tokenizer, tiny(vocab_size=len(tokenizer))))
    assert settings.items() >= (wanted | {"clean_up_tokenization_spaces": False}).items()


def test_the_stored_hub_id_is_never_that_of_another_tokenizer(folder):
    checkpoint = Checkpoint(folder)
    checkpoint.load_model = lambda *_, **__: tiny(vocab_size=259)
    assert checkpoint.config
    checkpoint.hub_id = "someone/model"
    assert Source.open(checkpoint, folder).hub_id is None
    assert Source.open(checkpoint, byte_tokenizer()).hub_id is None


def test_what_it_does_in_python_is_not_lost():
    class Shouting(tf.PreTrainedTokenizerFast):
        def __call__(self, texts, **options):
            return super().__call__([text.upper() for text in texts], **options)

    shouting = Shouting(tokenizer_object=byte_tokenizer().backend_tokenizer)
    with pytest.raises(pippin.PippinError, match="Shouting does more in Python"):
        pippin.explain(tiny(vocab_size=259), tokenizer=shouting)


@pytest.mark.parametrize("kind", ["GPT2", "Llama", "Bert", "T5", "Gemma", "XLMRoberta", "Qwen2"])
def test_a_missing_vocabulary_is_refused(tmp_path, kind):
    tiny().save_pretrained(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class=f"{kind}Tokenizer")
    with pytest.raises(pippin.PippinError, match="no vocabulary"):
        pippin.explain(tmp_path)


@pytest.mark.parametrize("size", [128, 4000])
def test_another_models_vocabulary_is_refused(size):
    with pytest.raises(pippin.PippinError, match="do not belong together"):
        pippin.explain(tiny(vocab_size=size), tokenizer=byte_tokenizer())


def test_padded_embeddings_and_a_spare_special_token_are_not(caplog):
    assert pippin.explain(tiny(vocab_size=320), tokenizer=byte_tokenizer()) == []
    spare = byte_tokenizer()
    spare.add_tokens(["<image>"], special_tokens=True)
    assert pippin.explain(tiny(vocab_size=259), tokenizer=spare) == []
    assert "<image>" in caplog.text


def test_a_resized_model_needs_its_new_tokenizer(folder, tmp_path):
    model = tf.AutoModelForCausalLM.from_pretrained(folder)
    model.resize_token_embeddings(260, mean_resizing=False)
    with pytest.raises(pippin.PippinError, match=r"out of date.*tokenizer="):
        pippin.explain(model)
    longer = byte_tokenizer()
    longer.add_tokens(["apple"])
    for given in (longer, False):
        assert converted(model, tmp_path, tokenizer=given).text.has_tokenizer == bool(given)
        pippin.verify(tmp_path / "model.mlpackage", model)


def test_a_vocabulary_without_its_merges_is_refused(tmp_path):
    tiny(vocab_size=260).save_pretrained(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    edit_json(tmp_path / "vocab.json", **byte_tokenizer().get_vocab(), ab=259)
    with pytest.raises(pippin.PippinError, match="merges"):
        pippin.explain(tmp_path)


@pytest.mark.parametrize(
    ("file", "name"),
    [("tokenizer_config.json", "model_max_length"), ("generation_config.json", "eos_token_id")],
)
def test_a_number_in_quotes(folder, file, name):
    edit_json(folder / file, **{name: "2"})
    with pytest.raises(pippin.PippinError, match=name):
        pippin.explain(folder)


def test_an_encoder_with_no_tokenizer_takes_token_ids(tmp_path):
    config = tf.BertConfig(
        vocab_size=99,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
    )
    tf.BertForSequenceClassification(config).save_pretrained(tmp_path / "bert")
    report = pippin.convert(tmp_path / "bert", path=tmp_path / "bert.mlpackage")
    assert report.verification.matches
    assert "tokenizer/tokenizer.json" not in read(report.path).attachments


def test_verify_compares_tokenizers(folder, tmp_path):
    own = pippin.convert(folder, path=tmp_path / "own", verify=False).path
    other = byte_tokenizer("{{ messages[0].content }}")
    chosen = pippin.convert(folder, path=tmp_path / "chosen", tokenizer=other, verify=False).path
    pippin.verify(own, folder)
    pippin.verify(chosen, folder)
    edit_json(folder / "tokenizer_config.json", split_special_tokens=True)
    with pytest.raises(pippin.Mismatch, match="tokenizer is not the source's"):
        pippin.verify(own, folder)


@pytest.mark.parametrize("cleans_up", [True, False])
def test_text_is_decoded_with_the_tokenizers_clean_up(cleans_up):
    pieces = [(each, -1.0) for each in ["<pad>", "</s>", "<unk>", "▁", "▁it", "'", "s", "."]]
    tokenizer = tf.T5Tokenizer(pieces, extra_ids=0, clean_up_tokenization_spaces=cleans_up)
    text, ids = Text(tokenizer_files(tokenizer, tiny(vocab_size=8)), {}), [4, 3, 5, 6, 4, 3, 7]
    assert "".join(text.decode(ids)) == tokenizer.decode(ids)
    assert (" ." in tokenizer.decode(ids)) != cleans_up
