"""Verifies a vision-language model's package: its logits for texts, and for text after images.

An audio language model's is verified in the same way, with speech.
"""

import mimetypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pippin.errors import PippinError
from pippin.generation import Generator
from pippin.generation.images import ImagePrompts
from pippin.generation.processor import is_per_token
from pippin.runtime.samples import listed
from pippin.verification.samples import picture
from pippin.verification.speech import given_clips, passage_clip
from pippin.verification.texts import Text, TextVerifier, sample_texts

# Text follows the prompt, but so little that some of the image's own tokens are compared too.
_REPLY = 40
# Where the package takes any image, a strip has few tiles, and still shows their order.
_STRIP = (1024, 256)


class VisionVerifier(TextVerifier):
    def __init__(self, model: Any, package: Generator, tolerance: float, samples: Any) -> None:
        """`samples` are texts and images."""
        assert package.media
        self._media = package.media
        self._images, texts = media_and_others(samples, self._media)
        super().__init__(model, package, tolerance, sample_texts(texts, package))

    def _first_trials(self, package: Generator, samples: Sequence[list[int]]) -> list[Text]:
        first, *others = super()._first_trials(package, samples)
        shown = [(made_up_title(self._media), each) for each in made_up_media(self._media)]
        shown += [("the samples", each) for each in self._images]
        return [first, *(self._after(*each) for each in shown), *others]

    def _after(self, title: str, image: Any) -> Text:
        image, prompt = self._media.fitted(image), self._media.about.example
        ids = list(map(int, self._media.encode(prompt, [image])))
        if len(ids) >= self._context:
            what = "an image of {} x {}".format(*image.size) if _is_image(image) else "a recording"
            raise PippinError(
                f"A prompt with {what} takes {len(ids)} tokens,"
                f" and the context is {self._context}. Pass a larger context."
            )
        own = {*self._media.about.media_tokens, *self._media.about.block_tokens}
        own |= {
            value for name, value in self._model.config.to_dict().items() if _is_id(name, value)
        }
        reply = [each for each in self._of_length(2 * _REPLY).tokens if each not in own][:_REPLY]
        trial = self._trial(title, [*ids, *reply][: self._context])
        trial.prompt, trial.images = prompt, [torch.from_numpy(np.array(image))]
        return trial

    def _logits(self, trial: Text, routing: Any = None) -> Tensor:
        # What a model keeps of one prompt's positions must not reach the next.
        for module in self._source_of(trial).modules():
            vars(module).update({"rope_deltas": None} if "rope_deltas" in vars(module) else {})
        if trial.images:
            return self._forward(trial, len(trial.tokens), routing)
        return super()._logits(trial, routing)

    def _source_of(self, trial: Text) -> Any:
        from pippin.recipes.causal import for_text  # It imports transformers, which takes seconds.

        model = super()._source_of(trial)
        return model if trial.images else for_text(model)

    def _model_inputs(self, trial: Text, ids: Tensor) -> dict[str, Any]:
        if not trial.images:
            return {"input_ids": ids}
        images = [self._media.open(each.numpy()) for each in trial.images]
        inputs = self._media.processor.for_model(self._model, trial.prompt, images)
        # In PaliGemma's token types, text that follows the prompt is 1.
        is_prefix = self._media.about.bidirectional == "prompt"
        for name, types in inputs.items():
            if is_per_token(name):
                value = int(is_prefix or name == "attention_mask")
                added = ids.shape[1] - types.shape[1]
                inputs[name] = torch.nn.functional.pad(types, (0, added), value=value)
        return inputs | {"input_ids": ids}

    def _explain(self, trial: Text, package: Generator, worst: Any) -> str:
        if trial.images:
            return "With text_only=True, the package takes text alone."
        return super()._explain(trial, package, worst)


def made_up_title(prompts: ImagePrompts) -> str:
    return "synthetic speech" if prompts.about.hearing else "a made-up picture"


def made_up_media(prompts: ImagePrompts, seed: int = 0) -> list[Any]:
    """A picture for each encoder, or speech for each duration, which leaves room for silence."""
    if hearing := prompts.about.hearing:
        rate, durations = hearing.sample_rate, enumerate(hearing.seconds, seed)
        return [passage_clip(rate, seconds * rate * 7 // 8, n, seed)[1] for n, seconds in durations]
    random = torch.Generator().manual_seed(seed)
    sizes = [each.size or _STRIP for each in prompts.about.encoders]
    pixels = (picture((1, 3, height, width), random)[0] for width, height in sizes)
    return [Image.fromarray(each.permute(1, 2, 0).byte().numpy()) for each in pixels]


def media_and_others(samples: Any, prompts: ImagePrompts) -> tuple[list[Any], list[Any]]:
    is_one = isinstance(samples, Image.Image) or _is_sound(samples)
    given = [] if samples is None else [samples] if is_one else list(listed(samples))
    hearing = prompts.about.hearing
    is_own = _is_sound if hearing else _is_image
    own, others = [x for x in given if is_own(x)], [x for x in given if not is_own(x)]
    if hearing and own:
        rate = hearing.sample_rate
        return list(given_clips(own, rate, rate * max(hearing.seconds))), others
    return list(map(prompts.open, own)), others


def _is_sound(sample: Any) -> bool:
    if isinstance(sample, Path):
        return not (mimetypes.guess_type(sample)[0] or "").startswith("text/")
    return isinstance(sample, np.ndarray | Tensor) and "float" in str(sample.dtype)


def _is_id(name: str, value: Any) -> bool:
    return name.endswith(("_id", "_index")) and isinstance(value, int)


def _is_image(sample: Any) -> bool:
    is_file = isinstance(sample, Path) and sample.suffix.lower() in Image.registered_extensions()
    return is_file or isinstance(sample, Image.Image)
