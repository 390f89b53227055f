"""Beam search, sampling and logits processors give what they give in transformers."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as tf

import pippin
from pippin.generation import Session
from pippin.generation.logits_processors import Processors
from pippin.generation.options import Options
from pippin.generation.sampling import Sampler
from pippin.package.generation import GenerationSettings
from tests.support.language import (
    byte_tokenizer,
    converted,
    random_tokens,
    reference_logits,
    tiny,
    token_errors,
)

# Several, so that texts end at many lengths.
STOPS = list(range(2, 40, 3))


@pytest.fixture(scope="module")
def exact(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    lm = converted(source, folder, tokenizer=byte_tokenizer(), precision="float32", verify=False)
    lm.stop_tokens = set(STOPS)
    return lm


def assert_as_transformers(lm, source, prompt, count=12, **options):
    made = source.generate(
        torch.tensor([prompt]),
        max_new_tokens=count,
        eos_token_id=sorted(lm.stop_tokens),
        tokenizer=byte_tokenizer(),
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    reply = lm.stream(prompt, count, **options)
    expected = [t for t in made.sequences[0, len(prompt) :].tolist() if t not in lm.stop_tokens]
    advance = Session.advance

    def without_near_ties(session, tokens):
        """A cache is float16, so the search gets PyTorch's logits once the package's match."""
        actual, wanted = advance(session, tokens), reference_logits(source, session.tokens)[-1]
        assert token_errors(actual, wanted) < 0.005
        return wanted

    with mock.patch.object(Session, "advance", without_near_ties):
        assert list(reply.token_ids()) == expected
    if options.get("num_beams"):
        assert reply.score == pytest.approx(float(made.sequences_scores), rel=1e-5)
    return reply


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True},
        {"num_beams": 3, "length_penalty": 1.5, "early_stopping": "never"},
        {"num_beams": 3, "length_penalty": -0.5, "min_new_tokens": 3},
        {"num_beams": 3, "repetition_penalty": 1.4, "renormalize_logits": True},
        {"num_beams": 3, "stop_strings": list("aeiou"), "encoder_no_repeat_ngram_size": 1},
        {"num_beams": 4, "min_length": 7, "no_repeat_ngram_size": 2, "length_penalty": 2.0}
        | {"forced_bos_token_id": 1, "forced_eos_token_id": 2, "early_stopping": True},
    ],
)
def test_beam_search(exact, source, options):
    for length in (1, 2, 5):
        assert_as_transformers(exact, source, random_tokens(length, seed=length), **options)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("mistral", {"sliding_window": 4}), ("lfm2", {"layer_types": ["conv", "full_attention"]})],
)
def test_beams_over_state_that_cannot_always_go_back(model_type, settings, tmp_path):
    source = tiny(model_type, **settings)
    lm = converted(source, tmp_path, precision="float32", verify=False)
    assert_as_transformers(lm, source, random_tokens(7), num_beams=3, min_new_tokens=10)


def test_beams_that_fill_the_context(exact):
    reply = exact.stream(random_tokens(125), num_beams=2, min_new_tokens=9)
    assert (len(list(reply.token_ids())), reply.ending) == (3, "context")


def test_sampled_beams_repeat_by_their_seed(exact):
    texts = [exact.generate("Hi", 6, num_beams=2, temperature=1, seed=n) for n in (0, 0, 1)]
    assert texts[0] == texts[1] != texts[2]


class Rising(tf.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores.masked_fill(torch.arange(259) <= input_ids[:, -1:] % 200, -torch.inf)


@pytest.mark.parametrize("beams", [{}, {"num_beams": 3}])
@pytest.mark.parametrize(
    "options",
    [
        {"logits_processor": tf.LogitsProcessorList([Rising()]), "repetition_penalty": 1.2},
        {"logits_processor": [tf.NoRepeatNGramLogitsProcessor(3)], "no_repeat_ngram_size": 1},
        {"prefix_allowed_tokens_fn": lambda batch, ids: [60 + len(ids), 90, 91]},
        {"stopping_criteria": [lambda ids, scores, **_: ids[:, -1] % 3 == 0]},
    ],
)
def test_the_callers_processors(exact, source, options, beams):
    assert_as_transformers(exact, source, [50, 51], **options, **beams)


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (lambda ids, scores: None, "must return a tensor"),
        (lambda ids, scores: scores * torch.nan, "NaN"),
        (lambda ids, scores: scores - torch.inf, "forbid every token"),
        ("json", "logits_processor cannot be"),
    ],
)
def test_bad_processors(exact, processor, message):
    with pytest.raises(pippin.PippinError, match=message):
        exact.generate("Hi", logits_processor=processor)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.7, "top_k": 5, "top_p": 0.7},
        {"top_k": 0, "top_p": 0.9, "repetition_penalty": 1.5},
        {"top_k": 999, "min_p": 0.1, "typical_p": 0.8},
        {"top_h": 0.6, "epsilon_cutoff": 0.01, "eta_cutoff": 0.02},
    ],
)
def test_sampling_draws_from_transformers_distribution(source, exact, options):
    prompt = [50, 51]
    made = source.generate(
        torch.tensor([prompt]),
        max_new_tokens=1,
        do_sample=True,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    expected = made.scores[0][0].softmax(-1).numpy()
    process = Processors(Options.of(GenerationSettings(), do_sample=True, **options), prompt, 9, [])
    scores = process([prompt], torch.from_numpy(exact.logits(prompt)[-1:]))[0]
    np.testing.assert_allclose(scores.softmax(-1), expected, atol=1e-4)
    sampler = Sampler(samples=True, seed=0)
    shares = (
        np.bincount([sampler.choose(scores.numpy()) for _ in range(3000)], minlength=259) / 3000
    )
    np.testing.assert_allclose(shares, expected, atol=0.03)
    assert not shares[expected == 0].any()


def test_logits_that_overflowed_are_not_sampled(source, tmp_path):
    broken = copy.deepcopy(source)
    broken.lm_head.weight.data[5] = torch.nan
    lm = converted(broken, tmp_path, precision="float32", verify=False)
    with pytest.raises(pippin.PippinError, match="not finite"):
        next(lm.stream([5, 6]).token_ids())


@pytest.mark.parametrize("layout", ["gpu", "ane"])
def test_an_encoder_decoder_searches_as_its_checkpoint_asks(layout, tmp_path):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "max_position_embeddings": 32, "vocab_size": 64, "init_std": 0.4}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
    model = tf.BartForConditionalGeneration(tf.BartConfig(**sizes)).eval()
    model.final_logits_bias[0, 2] = 3
    model.generation_config.update(num_beams=4, length_penalty=2.0, early_stopping=True)
    model.generation_config.update(min_length=6, max_length=14, forced_bos_token_id=0)
    model.generation_config.update(no_repeat_ngram_size=3, encoder_no_repeat_ngram_size=2)
    lm = converted(model, tmp_path, layout=layout, sizes={"source": [16]}, verify=False)
    for seed in range(3):
        source = random_tokens(9, 64, seed)
        expected = model.generate(torch.tensor([source]))[0, 1:-1].tolist()
        assert list(lm.stream(source).token_ids()) == expected
