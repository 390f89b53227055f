import numpy as np
import pytest
import torch
import transformers as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from pippin import PippinError
from pippin.generation.sampling import Sampler
from pippin.generation.text import Text, until
from pippin.package.language_model import CHAT_TEMPLATE_FILE, TOKENIZER_FILE
from tests.support.language import byte_tokenizer

TOKENIZER = {TOKENIZER_FILE: byte_tokenizer().backend_tokenizer.to_str().encode()}
HELLO = [{"role": "user", "content": "Hello"}]


def test_characters_that_span_tokens_stay_whole():
    text = Text(TOKENIZER, {})
    assert list(text.decode(text.encode("né 🍎!"))) == list("né 🍎!")


@settings(derandomize=True, max_examples=200)
@given(st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", min_size=2, max_size=2)))
def test_stop_strings_cut_the_text_however_it_arrives(pieces, stops):
    whole = "".join(pieces)
    end = min((whole.index(stop) for stop in stops if stop in whole), default=len(whole))
    assert "".join(until(pieces, stops)) == whole[:end]


@pytest.mark.parametrize(
    ("attachments", "message"),
    [
        (TOKENIZER, "no chat template"),
        (TOKENIZER | {CHAT_TEMPLATE_FILE: b"{{ ''.__class__.__mro__[1] }}"}, "unsafe"),
        (TOKENIZER | {CHAT_TEMPLATE_FILE: b"{{ raise_exception('No system role') }}"}, "No system"),
        ({TOKENIZER_FILE: b"{", CHAT_TEMPLATE_FILE: b"x"}, "tokenizer is damaged"),
    ],
)
def test_bad_attachments(attachments, message):
    with pytest.raises(PippinError, match=message):
        Text(attachments, {}).encode_chat(HELLO)


def test_sampling_follows_transformers_distribution():
    logits = torch.tensor([[2.0, -1.0, 1.5, 0.0, 1.0, 0.5, -2.0, 1.2]])
    history = torch.tensor([[0, 1]])
    processors = tf.LogitsProcessorList(
        [
            tf.RepetitionPenaltyLogitsProcessor(1.5),
            tf.TemperatureLogitsWarper(0.7),
            tf.TopKLogitsWarper(5),
            tf.TopPLogitsWarper(0.7),
        ]
    )
    expected = processors(history, logits.clone())[0].softmax(-1).numpy()
    sampler = Sampler(temperature=0.7, top_k=5, top_p=0.7, repetition_penalty=1.5, seed=0)
    chosen = [sampler.choose(logits[0].numpy(), [0, 1]) for _ in range(4000)]
    shares = np.bincount(chosen, minlength=8) / 4000
    np.testing.assert_array_equal(shares > 0, expected > 0)
    np.testing.assert_allclose(shares, expected, atol=0.03)


def test_logits_that_overflowed_are_not_sampled():
    with pytest.raises(PippinError, match="not finite"):
        Sampler().choose(np.array([0, np.nan]), [])
