"""Tiny speech models with random weights, saved as checkpoints."""

import json

import torch
import transformers as tf
from tokenizers import Tokenizer, models, pre_tokenizers

LETTERS = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ETAONIHSRD'"]
_SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_SMALL |= {"intermediate_size": 32, "vocab_size": len(LETTERS), "pad_token_id": 0}
_CONVOLUTIONS = {"conv_dim": (8, 8, 8), "conv_stride": (10, 8, 4), "conv_kernel": (20, 8, 5)}
_CONVOLUTIONS |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}


def ctc_checkpoint(folder, kind="wav2vec2"):
    """The model and its processor."""
    torch.manual_seed(0)
    extractor, settings = tf.Wav2Vec2FeatureExtractor(), _SMALL | _CONVOLUTIONS
    if kind == "wav2vec2-bert":
        extractor, settings = tf.SeamlessM4TFeatureExtractor(), _SMALL
    elif kind == "parakeet_ctc":
        encoder = _SMALL | {"subsampling_conv_channels": 8}
        extractor = tf.ParakeetFeatureExtractor()
        settings = {"encoder_config": encoder, "vocab_size": len(LETTERS), "pad_token_id": 0}
    elif kind == "sew-d":
        settings |= {"position_buckets": 16}
    model = tf.AutoModelForCTC.from_config(tf.AutoConfig.for_model(kind, **settings)).eval()
    model.save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({x: n for n, x in enumerate(LETTERS)}))
    tokenizer = tf.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
    for each in (extractor, tokenizer):
        each.save_pretrained(folder)
    return model, extractor, tokenizer


def whisper_checkpoint(folder, seconds=2, positions=24, **changes):
    """The model, its feature extractor and its tokenizer. `changes` are to how it generates."""
    torch.manual_seed(0)
    names = ["endoftext", "startoftranscript", "en", "de", "translate", "transcribe"]
    special = [f"<|{name}|>" for name in (*names, "startofprev", "nospeech", "notimestamps")]
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tf.WhisperTokenizer({x: n for n, x in enumerate([*letters, special[0]])}, [])
    tokenizer.add_tokens(special[1:], special_tokens=True)
    tokenizer.add_tokens([f"<|{n / 50:.2f}|>" for n in range(min(50 * seconds, 100) + 1)])
    end, start, en, de, translate, transcribe, previous, _, off = range(256, 265)
    ends = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end}
    ends["decoder_start_token_id"] = start
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
    config = tf.WhisperConfig(
        **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()},
        **ends,
        vocab_size=len(tokenizer),
        d_model=32,
        max_source_positions=50 * seconds,
        max_target_positions=positions,
        init_std=0.15,
    )
    model = tf.WhisperForConditionalGeneration(config).eval()
    settings = {
        "lang_to_id": {"<|en|>": en, "<|de|>": de},
        "task_to_id": {"translate": translate, "transcribe": transcribe},
        "forced_decoder_ids": [[1, None], [2, transcribe]],
        "no_timestamps_token_id": off,
        "prev_sot_token_id": previous,
        "max_initial_timestamp_index": 10,
        "alignment_heads": [[0, 1], [1, 0], [1, 1]],
        # Only ASCII is left, so that any tokens make a text.
        "suppress_tokens": [*range(94, 256), *range(start, off)],
        "begin_suppress_tokens": [end],
        "max_length": positions,
    }
    chosen = {name: value for name, value in (settings | changes).items() if value is not None}
    model.generation_config = tf.GenerationConfig(**ends, **chosen)
    extractor = tf.WhisperFeatureExtractor(chunk_length=seconds)
    for each in (model, extractor, tokenizer):
        each.save_pretrained(folder)
    return model, extractor, tokenizer


def letter_tokenizer(size):
    """Each token is one character."""
    backend = Tokenizer(models.BPE({chr(0x100 + n): n for n in range(size)}, []))
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend)


def pretrained(name, kind):
    """The model, its feature extractor and its tokenizer."""
    return [x.from_pretrained(name) for x in (kind, tf.AutoFeatureExtractor, tf.AutoTokenizer)]
