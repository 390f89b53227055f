"""A tokenizer.json for the SentencePiece tokenizers that transformers has only as Python code."""

from typing import Any

import tokenizers
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import generate_merges, import_protobuf

from pippin.sources.notices import notify

# The score of a token that only the other language has, and that must never be chosen.
_NEVER = -1e9
_TRIAL = "A Pippin isn't a COX; it's grown from 1,024.5 seeds!  Straße, café"


def with_backend(tokenizer: Any) -> Any:
    """An equal tokenizer that has a tokenizer.json, or else the one given."""
    pieces = getattr(tokenizer, "spm_source", None) or getattr(tokenizer, "sp_model", None)
    if pieces is None or hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer
    languages = getattr(tokenizer, "lang_token_to_id", {})
    vocabulary = tokenizer.get_vocab() | languages
    if sorted(vocabulary.values()) != list(range(len(vocabulary))):
        return tokenizer
    proto = import_protobuf().ModelProto.FromString(pieces.serialized_model_proto())
    scores = {each.piece: each.score for each in proto.pieces if each.type == each.NORMAL}
    backend = tokenizers.Tokenizer(_model(proto, scores, vocabulary, tokenizer))
    table = proto.normalizer_spec.precompiled_charsmap
    steps = [normalizers.Replace(tokenizers.Regex(" +"), " "), normalizers.Strip()]
    backend.normalizer = normalizers.Sequence([normalizers.Precompiled(table), *steps][not table :])
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.post_processor = _post_processor(tokenizer)
    backend.add_tokens(getattr(tokenizer, "supported_language_codes", []))
    backend.add_special_tokens(tokenizer.all_special_tokens)
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        name_or_path=tokenizer.name_or_path,
        model_max_length=tokenizer.model_max_length,
        clean_up_tokenization_spaces=tokenizer.clean_up_tokenization_spaces,
        **tokenizer.special_tokens_map,
    )
    ids = tokenizer.encode(_TRIAL)
    texts = {each.decode(ids, skip_special_tokens=True) for each in (made, tokenizer)}
    if made.encode(_TRIAL) != ids or len(texts) > 1:
        return tokenizer
    if absent := scores.keys() - vocabulary.keys():
        notify(
            f"The vocabulary lacks {len(absent):,} of its tokenizer's pieces, such as"
            f" {min(absent)!r}. transformers reads one as unknown, and the package spells it in"
            " shorter pieces."
        )
    return made


def _model(proto: Any, scores: dict[str, float], vocabulary: dict[str, int], tokenizer: Any) -> Any:
    if proto.trainer_spec.model_type == proto.trainer_spec.BPE:
        known = {piece: score for piece, score in scores.items() if piece in vocabulary}
        merges = generate_merges({piece: vocabulary[piece] for piece in known}, known)
        unknown = str(tokenizer.unk_token)
        return tokenizers.models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True)
    in_order = sorted(vocabulary, key=vocabulary.__getitem__)
    scored = [(piece, scores.get(piece, _NEVER * len(piece) ** 2)) for piece in in_order]
    return tokenizers.models.Unigram(scored, tokenizer.unk_token_id)


def _post_processor(tokenizer: Any) -> Any:
    """Puts around a text the tokens that `tokenizer` does, such as its language and its end."""
    text = -1
    ids = tokenizer.build_inputs_with_special_tokens([text])
    names = {f"special{each}": each for each in ids if each != text}
    return processors.TemplateProcessing(
        single=["$A" if each == text else f"special{each}" for each in ids],
        special_tokens=[
            {"id": name, "ids": [each], "tokens": tokenizer.convert_ids_to_tokens([each])}
            for name, each in names.items()
        ],
    )
