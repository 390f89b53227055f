"""The tokenizer that a package carries, held to the one that transformers makes of the source."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic_core
import transformers
from tokenizers import Tokenizer
from tokenizers.models import BPE, Unigram, WordPiece

from pippin.errors import Mismatch, PippinError
from pippin.generation.text import (
    TOKENIZER_CONFIG_FILE,
    TOOL_TEMPLATE_FILE,
    Text,
    load_tokenizer,
    tokenizer_settings,
)
from pippin.package.language_model import CHAT_TEMPLATE_FILE, TOKENIZER_FILE
from pippin.sources.checkpoint import Checkpoint
from pippin.sources.notices import notify
from pippin.sources.sentencepiece import with_backend

_FILES = (
    *("tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt", "tekken.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model"),
)
_OTHER_FILES = (
    *("merges.txt", "added_tokens.json", "special_tokens_map.json", "source.spm", "target.spm"),
    *("chat_template.jinja", "chat_template.json"),
)
# Embeddings are padded by up to 3% or so, and tiny ones by more.
_LEAST_SHARE, _MOST_SPARE = 0.8, 1024
_TEXTS = (
    "",
    "A Pippin isn't a COX; it's grown from 1,024.5 seeds!",
    "  two  spaces,\ta tab\r\n\nand def f(x):\n    return x ",
    "Café naïve e\u0301 Straße İstanbul \ufb01 Яблоко りんご 苹果 تفاحة 🍎👩\u200d🌾",
    "Some apples keep until spring. " * 500,
)
_CHAT = [{"role": "user", "content": _TEXTS[3]}]
# swift-transformers picks the algorithm by the class, and refuses one that it does not know. Given
# Llama's, it would also replace the file's post-processor.
_SWIFT_CLASSES = {WordPiece: "BertTokenizer", Unigram: "XLMRobertaTokenizer"}
_NOT_ITS_OWN = "replaces_checkpoint_tokenizer"


def own_tokenizer(checkpoint: Checkpoint, model: Any = None) -> Any:
    """None if it has no tokenizer's files, where transformers would make up an empty one."""
    if not checkpoint.fetch(_FILES + _OTHER_FILES) & set(_FILES):
        return None
    tokenizer = checkpoint.load(transformers.AutoTokenizer)
    if not isinstance(longest := tokenizer.model_max_length, int | float):
        raise PippinError(f"model_max_length of {checkpoint.source} is {longest!r}, not a number.")
    if model is not None and not checkpoint.adapter_files:
        now, config = _vocabulary_size(model.config), checkpoint.settings("config.json")
        stored = (config.get("text_config") or config).get("vocab_size", now)
        if now not in (stored, len(tokenizer)):
            raise PippinError(
                f"This model has {now:,} tokens, and had {stored:,} in {checkpoint.source}, so the"
                " tokenizer there is out of date. Pass yours as tokenizer=, or False for none."
            )
    return with_backend(tokenizer)


def given_tokenizer(given: Any) -> Any:
    """What the `tokenizer` option names. False is none."""
    if given is False:
        return None
    if isinstance(given, str | Path):
        return own_tokenizer(Checkpoint(given, holding=_FILES))
    if not isinstance(given, transformers.PreTrainedTokenizerBase):
        raise PippinError(
            "tokenizer must be a Hub id, a folder or a tokenizer of transformers, not"
            f" {type(given).__name__}."
        )
    return with_backend(given)


def hub_id_of(given: Any) -> str | None:
    """Where an app can download what the `tokenizer` option names. An object may be changed."""
    return Checkpoint(given, holding=_FILES).hub_id if isinstance(given, str | Path) else None


def tokenizer_files(
    tokenizer: Any, model: Any, *, is_own: bool = True, **call: Any
) -> dict[str, bytes]:
    """Attachments that encode as `tokenizer(texts, **call)` does, for this model.

    `call` may have `max_length`, with `truncation=True`, and `padding`.
    """
    if not hasattr(tokenizer, "backend_tokenizer"):
        notify(f"{type(tokenizer).__name__} exists only as Python code, so the package lacks it.")
        return {}
    backend = tokenizer.backend_tokenizer
    _require_fit(tokenizer, model, pads=bool(call.get("padding")))
    texts = _trial_texts(backend)
    # The backend keeps the truncation and padding of its last call, so this also sets them.
    expected = tokenizer(texts, verbose=False, **call)["input_ids"]
    files = {TOKENIZER_FILE: _compact(backend.to_str()).encode()}
    flags = {"split_special_tokens": tokenizer.split_special_tokens, _NOT_ITS_OWN: not is_own}
    settings = _for_swift(tokenizer) | {name: True for name, is_on in flags.items() if is_on}
    files[TOKENIZER_CONFIG_FILE] = json.dumps(settings).encode()
    if tokenizer.chat_template and model.can_generate():
        files[CHAT_TEMPLATE_FILE] = tokenizer.get_chat_template().encode()
        if (for_tools := tokenizer.get_chat_template(tools=[]).encode()) not in files.values():
            files[TOOL_TEMPLATE_FILE] = for_tools

    if difference := _difference(load_tokenizer(files), texts, expected):
        raise PippinError(
            f"{type(tokenizer).__name__} does more in Python than a tokenizer.json can:"
            f" {difference}. Give an example call, or a language model another tokenizer=."
        )
    if CHAT_TEMPLATE_FILE in files:
        _require_same_chat(Text(files, special_tokens(tokenizer)), tokenizer)
    if getattr(tokenizer, "sanitize_control_tokens", False) and model.can_generate():
        notify("The package does not apply its tokenizer's sanitize_control_tokens.")
    return files


def _for_swift(tokenizer: Any) -> dict[str, Any]:
    """What swift-transformers reads from tokenizer_config.json, and not from tokenizer.json."""
    model, normalizer = tokenizer.backend_tokenizer.model, tokenizer.backend_tokenizer.normalizer
    settings: dict[str, Any] = {
        "tokenizer_class": _SWIFT_CLASSES.get(type(model), "PreTrainedTokenizerFast"),
        "clean_up_tokenization_spaces": _cleans_up(tokenizer),
        **special_tokens(tokenizer),
    }
    if unknown := getattr(model, "unk_token", None):
        settings["unk_token"] = unknown
    if isinstance(model, BPE):
        settings["fuse_unk"] = model.fuse_unk
    if isinstance(model, WordPiece):
        normalize = normalizer.normalize_str if normalizer else str
        settings["do_lower_case"] = normalize("A") == "a"
        settings["handle_chinese_chars"] = normalize("果") != "果"
    return settings


def _cleans_up(tokenizer: Any) -> bool:
    # transformers itself skips the clean-up for BPE.
    is_bpe = isinstance(tokenizer.backend_tokenizer.model, BPE)
    return bool(tokenizer.clean_up_tokenization_spaces) and not is_bpe


def special_tokens(tokenizer: Any) -> dict[str, str]:
    """What a chat template may refer to."""
    named = tokenizer.special_tokens_map if tokenizer is not None else {}
    return {name: token for name, token in named.items() if isinstance(token, str)}


def is_the_checkpoints(carried: Mapping[str, bytes]) -> bool:
    """Whether attachments hold a tokenizer that did not come from the `tokenizer` option."""
    return TOKENIZER_FILE in carried and _NOT_ITS_OWN not in tokenizer_settings(carried)


def require_same_tokenizer(carried: Mapping[str, bytes], source: Mapping[str, bytes]) -> None:
    """Raises `Mismatch` if a package's attachments tokenize otherwise than its source's would."""
    if not is_the_checkpoints(carried) or TOKENIZER_FILE not in source:
        return
    actual, expected = load_tokenizer(carried), load_tokenizer(source)
    texts = _trial_texts(expected)
    difference = _difference(actual, texts, [each.ids for each in expected.encode_batch(texts)])
    if actual.get_vocab() != expected.get_vocab():
        difference = "their vocabularies differ"
    elif carried.get(CHAT_TEMPLATE_FILE) != source.get(CHAT_TEMPLATE_FILE):
        difference = "their chat templates differ"
    if difference:
        raise Mismatch(f"The package's tokenizer is not the source's: {difference}. Convert again.")


def _trial_texts(backend: Tokenizer) -> list[str]:
    added = [token.content for _, token in sorted(backend.get_added_tokens_decoder().items())]
    return [*_TEXTS, *(f"{token}a {token} b" for token in added[:4] + added[4:][-4:])]


def _difference(carried: Tokenizer, texts: list[str], expected: list[list[int]]) -> str | None:
    for text, actual, wanted in zip(texts, carried.encode_batch(texts), expected, strict=True):
        if actual.ids != wanted:
            return (
                f"{text[:60]!r} becomes {len(actual.ids)} tokens, {actual.ids[:12]}, and should"
                f" be {len(wanted)}, {wanted[:12]}"
            )
    return None


def _require_fit(tokenizer: Any, model: Any, pads: bool) -> None:
    name = f"The tokenizer of {tokenizer.name_or_path or 'this model'}"
    backend = tokenizer.backend_tokenizer
    vocabulary = backend.get_vocab()
    added = backend.get_added_tokens_decoder()
    if len(set(vocabulary.values()) - added.keys()) < 4 and all(t.special for t in added.values()):
        raise PippinError(
            f"{name} has no vocabulary, only special tokens. Put its tokenizer.json beside the"
            " weights, with the tokenizer's save_pretrained()."
        )
    rows = _vocabulary_size(model.config) or len(vocabulary)
    # A special token that no ordinary text needs may lie outside, as Gemma 3's image token does.
    needed = {*tokenizer.encode(""), tokenizer.pad_token_id if pads else None}
    outside = {token: id for token, id in vocabulary.items() if id >= rows}
    is_too_large = any(
        i in needed or i not in added or not added[i].special for i in outside.values()
    )
    if is_too_large or len(vocabulary) < min(_LEAST_SHARE * rows, rows - _MOST_SPARE):
        raise PippinError(
            f"{name} has {len(vocabulary):,} tokens, and the model has {rows:,}, so they do not"
            " belong together. Save the model with its own tokenizer, or pass that as tokenizer=."
        )
    if outside:
        notify(f"{name} has special tokens that the model cannot take, such as {min(outside)}.")


def _vocabulary_size(config: Any) -> int:
    return getattr(config.get_text_config(), "vocab_size", 0)


def _require_same_chat(text: Text, tokenizer: Any) -> None:
    # Ours goes first, as transformers would wait for ever on a template that does not end.
    try:
        actual = text.render_chat(_CHAT)
    except PippinError as error:
        notify(f"{error} This was on one message from a user.")
        return
    expected = tokenizer.apply_chat_template(_CHAT, add_generation_prompt=True, tokenize=False)
    # A template may print the time.
    if actual != expected and text.render_chat(_CHAT) != expected:
        raise PippinError(
            f"The chat template gives {actual!r} in a package, and {expected!r} in transformers."
            " Pass tokenizer= with another template, or none."
        )


def _compact(tokenizer_json: str) -> str:
    """Writes each merge as "a b" where that is unambiguous, which saves an eighth of the file."""
    content = pydantic_core.from_json(tokenizer_json)
    merges = [" ".join(pair) for pair in content["model"].get("merges", ())]
    # Readers of this form skip what looks like the header of a merges file.
    if not merges or any(each.count(" ") != 1 or each.startswith("#version") for each in merges):
        return tokenizer_json
    content["model"]["merges"] = merges
    return pydantic_core.to_json(content).decode()
