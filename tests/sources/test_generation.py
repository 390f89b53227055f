"""A package writes what transformers' `generate` does with the checkpoint's settings."""

import copy

import pytest
import torch
import transformers as tf

import pippin
from pippin.sources.generation import generation_settings
from tests.support.language import byte_tokenizer, converted, edit_json, tiny

PROMPT, COUNT = [40, 41, 42, 43], 12


@pytest.fixture(scope="module")
def model():
    return tiny(vocab_size=259, max_position_embeddings=96)


@pytest.fixture(scope="module")
def lm(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("settings")
    return converted(model, folder, tokenizer=byte_tokenizer(), precision="float32", verify=False)


@pytest.fixture(scope="module")
def sampling(model, tmp_path_factory):
    model, folder = copy.deepcopy(model), tmp_path_factory.mktemp("sampling")
    model.generation_config.update(do_sample=True, temperature=0.7, top_p=0.9, max_new_tokens=9)
    converted(model, folder, tokenizer=byte_tokenizer(), precision="float32", verify=False)
    return model, folder / "model.mlpackage"


def generated(model, prompt=PROMPT):
    made = model.generate(torch.tensor([prompt]), max_new_tokens=COUNT, tokenizer=byte_tokenizer())
    stop = model.generation_config.eos_token_id
    return [token for token in made[0, len(prompt) :].tolist() if token != stop]


# Each takes the tokens that the model writes with no settings.
SETTINGS = [
    lambda plain: {"suppress_tokens": plain[:2]},
    lambda plain: {"begin_suppress_tokens": plain[:2]},
    lambda plain: {"bad_words_ids": [plain[1:3], [2]]},
    lambda plain: {"sequence_bias": [[[7], 2.0], [plain[:2], -9.0]], "repetition_penalty": 1.3},
    lambda plain: {"sequence_bias": {(7,): 50.0}, "no_repeat_ngram_size": 2},
    lambda plain: {"sequence_bias": {(40,): 50.0, (7,): 25.0}, "encoder_no_repeat_ngram_size": 1},
    lambda plain: {"encoder_repetition_penalty": 50.0},
    lambda plain: {"eos_token_id": plain[1], "min_length": 9},
    lambda plain: {"eos_token_id": plain[1], "min_new_tokens": 4},
    lambda plain: {"forced_eos_token_id": 2},
    lambda plain: {"forced_bos_token_id": 9, "begin_suppress_tokens": list(range(20, 259))},
    lambda plain: {"exponential_decay_length_penalty": (2, 3.0)},
    lambda plain: {"sequence_bias": {(70,): 50.0}, "stop_strings": ["ddd", "no"]},
]


@pytest.mark.parametrize("prompt", [PROMPT, PROMPT[:1]])
@pytest.mark.parametrize("choose", SETTINGS)
def test_each_setting_acts_as_in_transformers(model, lm, choose, prompt):
    plain, model, lm = generated(model, prompt), copy.deepcopy(model), copy.copy(lm)
    model.generation_config.update(**choose(plain))
    lm.settings = generation_settings(model)
    lm.stop_tokens = {model.generation_config.eos_token_id}
    assert list(lm.stream(prompt, COUNT).token_ids()) == generated(model, prompt) != plain


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_a_package_carries_them_and_a_caller_may_change_them(model, tmp_path, file):
    folder, plain = tmp_path / "checkpoint", generated(model)
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    biases = [[plain[:1], float("-inf")]]
    edit_json(folder / file, sequence_bias=biases, repetition_penalty=1.2, eos_token_id=2)
    lm = converted(folder, tmp_path, precision="float32", verify=False)

    expected = generated(tf.AutoModelForCausalLM.from_pretrained(folder))
    assert list(lm.stream(PROMPT, COUNT).token_ids()) == expected != plain
    smaller = pippin.compress(
        tmp_path / "model.mlpackage", tmp_path / "small", "int8", verify=False
    )
    assert pippin.load_lm(smaller.path).settings == lm.settings
    without = lm.stream(PROMPT, COUNT, sequence_bias=[], repetition_penalty=1)
    assert list(without.token_ids()) == plain


def test_the_rest_are_named(caplog):
    model = tiny()
    model.generation_config.update(num_beams=1, top_k=5, do_sample=False)
    generation_settings(model)
    assert "does not apply" not in caplog.text
    model.generation_config.update(num_beams=4, do_sample=True, guidance_scale=2.0)
    generation_settings(model)
    assert "this model's guidance_scale=2.0." in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"temperature": 0.3}, "temperature is 0.7 in the package, and 0.3 in the source"),
        ({"num_beams": 3}, "num_beams is 1 in the package, and 3"),
        ({"eos_token_id": [2, 9]}, r"stops at the tokens \[9\]"),
    ],
)
def test_verify_notices_other_settings(sampling, change, message):
    model, path = copy.deepcopy(sampling)
    model.generation_config.update(**change)
    with pytest.raises(pippin.Mismatch, match=message):
        pippin.verify(path, model)


def test_the_checkpoints_sampling_and_length_apply(sampling, lm, cli):
    model, path = sampling
    assert pippin.verify(path, model).matches
    carried = pippin.load_lm(path)
    expected = lm.generate("Hi", 9, temperature=0.7, top_k=50, top_p=0.9, seed=3)
    assert carried.generate("Hi", seed=3) == expected != lm.generate("Hi", 9)
    assert cli("generate", path, "Hi", "--no-chat", "--seed", 3, "--json").json["text"] == expected
    for greedy in ({"temperature": 0}, {"do_sample": False}):
        assert carried.generate("Hi", 12, **greedy) == lm.generate("Hi", 12)


@pytest.mark.parametrize(
    ("settings", "given", "count"),
    [
        ({}, {}, 64),
        ({"max_length": 11}, {}, 7),
        ({"max_length": 3}, {}, 64),
        ({"max_length": 11, "max_new_tokens": 2}, {}, 2),
        ({"max_new_tokens": 2}, {"max_length": 9}, 5),
        ({"max_length": 11}, {"max_new_tokens": 9}, 9),
        ({"max_length": 11}, {"max_new_tokens": None}, None),
    ],
)
def test_lengths(lm, settings, given, count):
    lm = copy.copy(lm)
    lm.settings, lm.stop_tokens = lm.settings.model_copy(update=settings), set()
    tokens = list(lm.stream(PROMPT, **given).token_ids())
    assert len(tokens) == (count or lm.context - len(PROMPT))


@pytest.mark.parametrize(
    ("stored", "top_k"),
    [
        ({"temperature": -1.0, "typical_p": 0.0, "top_k": 7}, 7),
        ({"do_sample": True, "top_k": -1}, 0),
        ({"do_sample": True, "top_p": 0.0}, 1),
    ],
)
def test_odd_sampling_settings_that_checkpoints_have(stored, top_k):
    model = tiny()
    vars(model.generation_config).update(stored)
    assert generation_settings(model).top_k == top_k


def test_a_setting_that_makes_no_sense():
    model = tiny()
    model.generation_config.repetition_penalty = -1
    with pytest.raises(pippin.PippinError, match="repetition_penalty cannot be -1"):
        pippin.explain(model)
