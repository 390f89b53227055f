"""The types with no encoder in transformers' seq2seq and speech mappings: audio language models."""

CONVERTED = [
    *("audioflamingo3", "fun_asr_nano", "glmasr", "granite_speech", "granite_speech_plus"),
    *("moss_transcribe_diarize", "musicflamingo", "nemo_speechlm", "omniasr", "qwen2_audio"),
    *("qwen3_asr", "vibevoice_asr", "voxtral"),
]
# Their feature extractors do. `make wild` has it.
NEED_TORCHAUDIO = ["fun_asr_nano", "granite_speech", "granite_speech_plus"]

_STREAMS = "A frame of sound is added to each token that it writes", "hears while it writes"
# The cause, and what the refusal says.
REFUSED = {
    "kyutai_speech_to_text": _STREAMS,
    "vibevoice": ("It writes sound, by diffusion", "writes sound"),
    "voxtral_realtime": _STREAMS,
}
