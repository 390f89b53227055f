"""Tiny speech models with random weights, saved as checkpoints."""

import json

import torch
import transformers as tf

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
