"""A vision-language model also calibrates on images, and is measured on a reply about one.

An audio language model has recordings in their place.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import torch

from pippin.compression.loss import LanguageLoss, Outputs, language_loss
from pippin.compression.realistic import dead_leaves
from pippin.compression.recording import Recorder
from pippin.compression.texts import TextWorkload
from pippin.compression.workload import hold_out
from pippin.generation import from_models
from pippin.generation.media import MediaToken
from pippin.package.language_model import LOGITS
from pippin.package.program import Model
from pippin.progress import Steps
from pippin.runtime import Observer
from pippin.verification.prose import HELD_OUT
from pippin.verification.vision import made_up_media, made_up_title, media_and_others

_REPLY = 32


class VisionWorkload(TextWorkload):
    def __init__(self, models: Sequence[Model], given: str | Iterable[Any] | None) -> None:
        prompts = from_models(models).media
        assert prompts
        self._media = prompts
        images, texts = media_and_others(given, prompts)
        super().__init__(models, None if given is None or (images and not texts) else texts)
        self._are_given = bool(images)
        images, kept = hold_out(images, 1, 1)
        self._images = images or self._made_up(HELD_OUT + 1)
        self._shown, *_ = kept or self._made_up(HELD_OUT)
        subject = f"the {prompts.item} held out" if kept else made_up_title(prompts)
        self.measured_on += f" and a reply about {subject}"

    def calibrate(self, recorder: Recorder, rows: int, steps: Steps) -> None:
        super().calibrate(recorder, rows, steps)
        model = from_models(recorder.models, recorder)
        for image in steps.each("Recording media", self._images, len(self._images)):
            model.session().advance(self._prompt(image)[: model.context])
        given = f"the {self._media.item}s given"
        self.calibrated_on += f" and {given if self._are_given else made_up_title(self._media)}"

    def outputs(
        self, models: Sequence[Model], brief: bool = False, observer: Observer | None = None
    ) -> Outputs:
        prompt, reply = self._question
        session = from_models(models, observer).session()
        first = torch.from_numpy(session.advance(prompt))[None]
        logits = torch.cat([first, torch.from_numpy(session.feed(reply))])
        return [{LOGITS: logits}, *super().outputs(models, brief, observer)]

    def loss(self, found: Outputs) -> LanguageLoss:
        texts = [[0, *self._question[1]], *self._held_out][: len(found)]
        wanted, got = ([x[LOGITS] for x in each[: len(found)]] for each in (self.expected, found))
        return language_loss(texts, wanted, got)

    @cached_property
    def _question(self) -> tuple[list[int], list[int]]:
        """A prompt with the first tile of a picture, and the float model's reply."""
        prompt = self._prompt(self._shown)
        calls = {at: x.row[0] for at, x in enumerate(prompt) if isinstance(x, MediaToken) and x.row}
        if others := [at for at, call in calls.items() if call is not calls[min(calls)]]:
            del prompt[others[0] : others[-1] + 1]
        session = from_models(self.models).session()
        reply = [int(session.advance(prompt).argmax())]
        while len(reply) < min(_REPLY, self._about.context - len(prompt)):
            reply.append(int(session.advance(reply[-1:]).argmax()))
        return prompt, reply

    def _made_up(self, seed: int) -> list[Any]:
        made = made_up_media(self._media, seed)
        hears = self._media.about.hearing
        return made if hears else [dead_leaves(x.width, x.height, seed) for x in made]

    def _prompt(self, image: Any) -> list[int]:
        return self._media.encode(self._media.about.example, [image])
