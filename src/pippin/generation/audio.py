"""From a prompt and its recordings to tokens, in the way of images."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from pippin.errors import PippinError
from pippin.generation.images import ImagePrompts, render_chat
from pippin.generation.text import Messages
from pippin.package.media import Hearing
from pippin.runtime.audio import Recording


class AudioPrompts(ImagePrompts):
    kind, item = "audio", "recording"

    @property
    def hearing(self) -> Hearing:
        assert self.about.hearing
        return self.about.hearing

    def open(self, given: Any) -> np.ndarray:
        """The samples of a file or an array, which must not be too long."""
        rate, longest = self.hearing.sample_rate, max(self.hearing.seconds)
        samples = Recording(given, rate).read(0, longest * rate + 1)
        if len(samples) > longest * rate:
            raise PippinError(
                f"This recording is longer than the {longest} seconds that the package takes. Cut"
                " it, use `pippin transcribe`, or convert again with a larger size for seconds."
            )
        return samples

    def fitted(self, samples: Any) -> Any:
        """Padded with silence to the shortest duration that holds it."""
        lengths = (each * self.hearing.sample_rate for each in self.hearing.seconds)
        return np.pad(samples, (0, min(x for x in lengths if x >= len(samples)) - len(samples)))

    def render(self, messages: Messages, variables: Mapping[str, Any]) -> tuple[str, list[Any]]:
        about = self.about
        inline = about.placeholder if self.hearing.is_inline else ""
        return render_chat(self._text, messages, variables, about.takes_parts, self.open, inline)


def recordings(audio: Any) -> list[Any]:
    """A list holds several, unless it holds samples."""
    is_list = isinstance(audio, list | tuple) and not (audio and isinstance(audio[0], numbers.Real))
    return list(audio) if is_list else [] if audio is None else [audio]
