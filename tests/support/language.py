"""Tiny language models with real tokenizers, and the comparison that their packages must pass."""

import json

import numpy as np
import tokenizers
import torch
import transformers as tf

import pippin
from tests.support.apple import read_back
from tests.support.zoo import DECODER, randomize

CHAT_TEMPLATE = (
    "{% for message in messages %}{{ bos_token }}{{ message.role }}: {{ message.content }}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}{{ bos_token }}assistant: {% endif %}"
)


def byte_tokenizer(chat_template=CHAT_TEMPLATE):
    """One token for each byte, so that most characters span several."""
    symbols = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({s: i for i, s in enumerate(symbols)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=chat_template,
    )


def tiny(model_type="llama", **settings):
    """An unmodified architecture at the zoo's size, with weights that all matter."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = tf.AutoConfig.for_model(model_type, **DECODER | settings)
        model = tf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        randomize(model, {})
    return model


def adapted(model, config=None, seed=0):
    """The model, changed in place, with an adapter whose weights all matter."""
    import peft

    torch.manual_seed(seed)
    model = peft.get_peft_model(model, config or peft.LoraConfig(target_modules="all-linear"))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += torch.randn_like(weight) / 8
    return model.eval()


def edit_json(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


def converted(model, folder, **options):
    path = folder / "model.mlpackage"
    pippin.convert(model, path=path, **options)
    read_back(path)
    return pippin.load_lm(path)


def random_tokens(count, vocabulary=128, seed=1):
    return np.random.default_rng(seed).integers(vocabulary, size=count).tolist()


def reference_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def token_errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def assert_matches(package, model, count=24, summary=np.max):
    """One pass and token-by-token decoding both give PyTorch's logits."""
    tokens = random_tokens(count, package.vocabulary)
    expected = reference_logits(model, tokens)
    session = package.session()
    stepwise = np.concatenate([session.feed([token]) for token in tokens])
    assert summary(token_errors(package.logits(tokens), expected)) < 0.01
    assert summary(token_errors(stepwise, expected)) < 0.01


def conversation_errors(package, model, prompt=70, seed=1):
    """Each token's error in a prompt, single steps, and a second text that shares a prefix."""
    tokens = random_tokens(2 * prompt, min(package.vocabulary, 120), seed)
    first, second = tokens[: prompt + 10], tokens[: prompt - 4] + tokens[-10:]
    session = package.session()
    rows = [session.feed(first[:prompt]), *(session.feed([token]) for token in first[prompt:])]
    kept = session.keep_prefix(second)
    assert kept <= prompt - 4
    rows.append(session.feed(second[kept:]))
    expected = [reference_logits(model, first), reference_logits(model, second)[kept:]]
    return token_errors(np.concatenate(rows), np.concatenate(expected))
