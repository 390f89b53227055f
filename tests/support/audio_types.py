"""A tiny audio language model of each type in transformers, with its own processor."""

import inspect
import re

import numpy as np
import pytest
import tokenizers
import torch
import transformers as tf
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from tests.seq2seq.audio_model_types import NEED_TORCHAUDIO
from tests.support.seq2seq_types import MAPPINGS, randomized
from tests.support.vision_types import VOCABULARY, _merged, _shrunk

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ part.text if part.type == 'text' else 'SOUND' }}{% endfor %}. {% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
# Granite's takes only strings.
PLAIN_TEMPLATE = "{% for m in messages %}{{ m.role + ': ' + m.content }}. {% endfor %}assistant:"
CODEC = {"num_filters": 2, "depths": [1] * 7, "ffn_expansion": 2}
GRANITE = {
    "encoder_config": {"hidden_dim": 32, "dim_head": 8, "context_size": 40, "max_pos_emb": 64},
    "window_size": 15,
}
# What shrinking does not get right.
SETTINGS = {
    "fun_asr_nano": {
        "adaptor_config": {"intermediate_size": 8},
        "audio_config": {"num_timestamp_prediction_layers": 1},
    },
    "glmasr": {"audio_config": {"intermediate_size": 128}},
    "granite_speech": GRANITE,
    "granite_speech_plus": GRANITE,
    "moss_transcribe_diarize": {"audio_chunk_size": 480_000},
    "musicflamingo": {"head_dim": 32},
    "omniasr": {"audio_config": {"conv_dim": [8] * 7}},
    "vibevoice_asr": {
        "acoustic_tokenizer_encoder_config": CODEC,
        "semantic_tokenizer_encoder_config": CODEC,
        "acoustic_tokenizer_chunk_size": 32_000,
    },
    "voxtral": {"audio_config": {"intermediate_size": 128}},
}


def tiny_audio_model(model_type, **changes):
    settings = _shrunk(tf.AutoConfig.for_model(model_type).to_dict())
    settings = _merged(_merged(settings, SETTINGS.get(model_type, {})), changes)
    kind = getattr(tf, (MAPPINGS["seq2seq"] | MAPPINGS["speech"])[settings.pop("model_type")])
    return randomized(kind, tf.AutoConfig.for_model(model_type, **settings))


def tiny_audio_pair(model_type):
    if model_type in NEED_TORCHAUDIO:
        pytest.importorskip("torchaudio")
    kind = getattr(tf, PROCESSOR_MAPPING_NAMES[model_type])
    stored = tf.AutoConfig.for_model(model_type).to_dict()
    extractor = FEATURE_EXTRACTOR_MAPPING_NAMES.get(model_type, "WhisperFeatureExtractor")
    bins = {"feature_size": 128} if "'num_mel_bins': 128" in str(stored) else {}
    tokenizer = _tokenizer(kind)
    parts = [getattr(tf, extractor)(**bins), *[tokenizer] * (len(kind.get_attributes()) - 1)]
    processor = kind(*parts)
    if model_type.startswith("granite"):
        processor.chat_template = PLAIN_TEMPLATE
    elif model_type not in ("qwen2_audio", "voxtral"):
        processor.chat_template = TEMPLATE.replace("SOUND", processor.audio_token)
    name = "audio_token_index" if "audio_token_index" in stored else "audio_token_id"
    model = tiny_audio_model(model_type, **{name: tokenizer.vocab[processor.audio_token]})
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    return model, processor


def _tokenizer(kind):
    """Bytes, and each special token that the processor mentions. Voxtral's audio is token 24."""
    named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    if kind is tf.Qwen3ASRProcessor:
        named |= {f"audio{x}_token": f"<audio{x}>" for x in ("", "_bos", "_eos")}
    mentioned = re.findall(r"<[\w|]+>", inspect.getsource(kind))
    mentioned += ["[AUDIO]", "[BEGIN_AUDIO]", "[INST]", "[/INST]", "[TRANSCRIBE]"]
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pieces.insert(24, "[AUDIO]")
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(each, -1.0) for each in pieces], 0))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([*named.values(), *sorted(set(mentioned))])
    assert backend.get_vocab_size() <= VOCABULARY
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, **named)


def extractor_of(processor):
    return getattr(processor, "feature_extractor", None) or processor.audio_processor


def source_inputs(processor, question, recordings, seconds):
    """What transformers alone makes of a question, and of recordings padded to these durations."""
    rate = extractor_of(processor).sampling_rate
    audio = [np.pad(x, (0, s * rate - len(x))) for x, s in zip(recordings, seconds, strict=True)]
    if isinstance(processor, tf.VoxtralProcessor):  # As mistral-common encodes it.
        text = f"<s>[INST]{('[BEGIN_AUDIO]' + '[AUDIO]' * 375) * len(audio)}{question}[/INST]"
        features = processor._retrieve_input_features(audio, **processor.audio_kwargs)
        return {**processor.tokenizer(text, return_tensors="pt"), "input_features": features}
    content = [*({"type": "audio", "audio": x} for x in audio), {"type": "text", "text": question}]
    if processor.chat_template == PLAIN_TEMPLATE:
        content = processor.audio_token * len(audio) + question
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
    )
    inputs = processor(text=[text], audio=audio, sampling_rate=rate, return_tensors="pt")
    return {**inputs, **({"sample": False} if "VibeVoice" in type(processor).__name__ else {})}


def generated(model, inputs, count=8):
    with torch.no_grad():
        ids = model.generate(**inputs, max_new_tokens=count, do_sample=False)
    new = ids[0, inputs["input_ids"].shape[1] :].tolist()
    return [token for token in new if token != model.generation_config.eos_token_id]


def step_errors(package, model, processor, recordings, seconds):
    """Each token's relative error, for a question about recordings and then single tokens."""
    inputs, reply = source_inputs(processor, "Who?", recordings, seconds), [70, 71, 72, 73]
    parts = [*({"type": "audio", "audio": x} for x in recordings), {"type": "text", "text": "Who?"}]
    tokens = package.encode_chat([{"role": "user", "content": parts}])
    assert list(map(int, tokens)) == inputs["input_ids"][0].tolist()
    session = package.session()
    actual = np.concatenate([session.feed(tokens), *(session.feed([x]) for x in reply)])
    inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([reply])], 1)
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    with torch.no_grad():
        expected = model(**inputs, use_cache=False).logits[0].numpy()
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
