"""An audio language model, which also transcribes recordings of any length."""

from typing import Any

from pippin.errors import PippinError
from pippin.generation.audio import AudioPrompts
from pippin.generation.generator import Generator
from pippin.generation.transcript import Transcript, between_pauses, filled
from pippin.runtime.audio import Recording, Sound

_QUESTION = "Transcribe the speech."
# Qwen3-ASR names the language before this.
_TEXT_MARK = "<asr_text>"


class AudioGenerator(Generator):
    media: AudioPrompts

    def transcribe(
        self,
        audio: Sound,
        *,
        prompt: str | None = None,
        language: str | None = None,
        task: str | None = None,
        timestamps: bool = False,
        progress: bool = False,
        **options: Any,
    ) -> Transcript:
        """Asks of each window in turn, which is a segment. Takes the options of `stream`.

        The `prompt` is by default the processor's own request for a transcript.
        """
        if language or task:
            raise PippinError("Only Whisper takes a language or a task. Give neither.")
        hearing = self.media.hearing
        prompt = prompt or ("" if hearing.request else _QUESTION)
        options.setdefault("max_new_tokens", None)

        def text_of(samples: Any) -> str:
            reply = self.generate(prompt, audio=samples, **options)
            return reply.rpartition(_TEXT_MARK)[2]

        recording = Recording(audio, hearing.sample_rate)
        spans = between_pauses(recording, max(hearing.seconds) * hearing.sample_rate, text_of)
        return filled(Transcript(), spans, recording, progress)
