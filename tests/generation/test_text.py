import pytest
import transformers as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from pippin import PippinError
from pippin.generation.text import Text, cleaned_up, until
from pippin.package.language_model import CHAT_TEMPLATE_FILE, TOKENIZER_FILE
from tests.support.language import byte_tokenizer

TOKENIZER = {TOKENIZER_FILE: byte_tokenizer().backend_tokenizer.to_str().encode()}
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = b"{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"


def test_characters_that_span_tokens_stay_whole():
    text = Text(TOKENIZER, {})
    assert list(text.decode(text.encode("né 🍎!"))) == list("né 🍎!")


@settings(derandomize=True, max_examples=200)
@given(st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", min_size=2, max_size=2)))
def test_stop_strings_cut_the_text_however_it_arrives(pieces, stops):
    whole = "".join(pieces)
    end = min((whole.index(stop) for stop in stops if stop in whole), default=len(whole))
    assert "".join(until(pieces, stops)) == whole[:end]


@settings(derandomize=True, max_examples=300)
@given(st.lists(st.sampled_from([" ", " ", "'", ".", "n", "t", "s", "ve", " apple", " ?"])))
def test_spaces_are_cleaned_up_however_the_text_arrives(pieces):
    expected = tf.PreTrainedTokenizerBase.clean_up_tokenization(None, "".join(pieces))
    assert "".join(cleaned_up(pieces)) == expected


@pytest.mark.parametrize(
    ("attachments", "message"),
    [
        (TOKENIZER, "no chat template"),
        (TOKENIZER | {CHAT_TEMPLATE_FILE: b"{{ ''.__class__.__mro__[1] }}"}, "unsafe"),
        (TOKENIZER | {CHAT_TEMPLATE_FILE: b"{{ raise_exception('No system role') }}"}, "No system"),
        (TOKENIZER | {CHAT_TEMPLATE_FILE: b"{{ namespace(__html__=1) }}"}, "unsafe"),
        (TOKENIZER | {CHAT_TEMPLATE_FILE: b"{% if %}"}, "Expected an expression"),
        (TOKENIZER | {CHAT_TEMPLATE_FILE: ENDLESS}, "does not end"),
        (TOKENIZER | {CHAT_TEMPLATE_FILE: b"{{ 'a b ' * 10**6 }}"}, "4,000,000 characters"),
        (TOKENIZER | {CHAT_TEMPLATE_FILE: b"{{ 'a'.ljust(600_000_000) | list }}"}, "over 500 MB"),
        ({TOKENIZER_FILE: b"{", CHAT_TEMPLATE_FILE: b"x"}, "tokenizer is damaged"),
    ],
)
def test_bad_attachments(attachments, message):
    with pytest.raises(PippinError, match=message):
        Text(attachments, {}).encode_chat(HELLO)


def test_a_template_has_what_transformers_gives_it():
    template = """
    {%- set seen = namespace(count=0) %}
    {% for message in messages %}
        {% if message.role == "system" %}{% continue %}{% endif %}
        {% set seen.count = seen.count + 1 %}
        {% generation %}{{ message | tojson }}{% endgeneration %}
        {{ dict(n=seen.count) | tojson(indent=1) }}
    {% endfor %}
    {{ tools is none }} {{ documents is none }} {{ strftime_now("%Y") | length }} {{ eos_token }}
    """
    messages = [{"role": "system", "content": "x"}, {"role": "user", "content": "<é>", "id": None}]
    text = Text({CHAT_TEMPLATE_FILE: template.encode()}, {"eos_token": "</s>"})
    expected = byte_tokenizer(template).apply_chat_template(messages, tokenize=False)
    assert text.render_chat(messages) == expected
