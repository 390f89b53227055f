"""An encoder-decoder that takes a picture, such as one that reads text in it."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from pippin.errors import PippinError
from pippin.generation.generator import Generator
from pippin.generation.images import open_images
from pippin.generation.processor import Inputs, source_processor
from pippin.package.media import PROCESSOR_FILE
from pippin.package.metadata import damaged


class PictureGenerator(Generator):
    def _source_and_start(self, prompt: Any, images: list[Any]) -> tuple[Any, list[int]]:
        """The prompt goes to the encoder if that takes text too. Or else the reply starts with it.

        With no image, it may be a dict of the encoder's own inputs.
        """
        start = self.start_tokens
        if not images and isinstance(prompt, Mapping):
            return prompt, start
        if not isinstance(prompt, str):
            raise PippinError("With a picture, the prompt must be text.")
        if prompt and not self.source_vocabulary:
            given = self.text.encode(prompt, add_special_tokens=False)
            start = given if self._settings.get("prompt_is_start") else [*start, *given]
        return self.prepared(images, prompt), start

    def source_inputs(self, source: Any) -> dict[str, Any]:
        """A source may also be a picture."""
        is_ready = source is None or isinstance(source, Mapping)
        return super().source_inputs(source if is_ready else self.prepared(source))

    def prepared(self, images: Any, prompt: str | None = None) -> Inputs:
        """The encoder's inputs, by the processor that the package carries."""
        if len(opened := open_images(images)) != 1:
            raise PippinError(
                f"This model reads one picture, and was given {len(opened)}. Pass it as images=,"
                " or --image."
            )
        made = self._process(opened[0], prompt)
        return {each.name: made[each.name] for each in self.driver.source_features()[0]}

    @cached_property
    def _settings(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.driver.parts[0].package.attachments[PROCESSOR_FILE]))
        except (ValueError, TypeError) as error:
            raise damaged(f"its processor cannot be read: {error}") from None

    @cached_property
    def _process(self) -> Any:
        try:
            return source_processor(self._settings, self.text, bool(self.source_vocabulary))
        except (LookupError, ValueError, TypeError, AttributeError) as error:
            raise damaged(f"its processor cannot be made: {error!r}") from None
