"""Voxtral's prompts. transformers leaves them to mistral-common, which a package cannot carry."""

from dataclasses import dataclass
from typing import Any

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ {'system': '[SYSTEM_PROMPT]', 'user': '[INST]', 'assistant': ''}[m.role] }}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '[BEGIN_AUDIO][AUDIO]' if part.type == 'audio' else part.text }}{% endfor %}{% endif %}"
    "{{ {'system': '[/SYSTEM_PROMPT]', 'user': '[/INST]', 'assistant': eos_token}[m.role] }}"
    "{% endfor %}"
)
REQUEST = "<s>[INST][BEGIN_AUDIO][AUDIO][/INST][TRANSCRIBE]"
_FRAMES_A_TOKEN = 8


def is_its(processor: Any) -> bool:
    return type(processor).__name__ == "VoxtralProcessor"


@dataclass
class VoxtralProcessor:
    """Called like other processors, it repeats the placeholder of each recording."""

    inner: Any

    def __call__(
        self, text: list[str], audio: list[Any], sampling_rate: int, **options: Any
    ) -> Any:
        settings, token = self.inner.audio_kwargs, self.inner.audio_token
        features = self.inner._retrieve_input_features(audio, **settings)
        whole, *others = text[0].split(token)
        if len(others) != len(audio):
            raise ValueError(f"the text must have one {token} for each recording.")
        for samples, after in zip(audio, others, strict=True):
            chunks = -(-len(samples) // settings["pad_to_multiple_of"])
            whole += token * (chunks * features.shape[-1] // _FRAMES_A_TOKEN) + after
        return {**self.inner.tokenizer([whole], **options), "input_features": features}
