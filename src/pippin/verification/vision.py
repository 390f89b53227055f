"""Verifies a vision-language model's package: its logits for texts, and for text after images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pippin.errors import PippinError
from pippin.generation import Generator
from pippin.generation.images import ImagePrompts, open_image
from pippin.generation.processor import is_per_token
from pippin.runtime.samples import listed
from pippin.verification.samples import picture
from pippin.verification.texts import Text, TextVerifier, sample_texts

# Text follows the prompt, but so little that some of the image's own tokens are compared too.
_REPLY = 40
# Where the package takes any image, a strip has few tiles, and still shows their order.
_STRIP = (1024, 256)


class VisionVerifier(TextVerifier):
    def __init__(self, model: Any, package: Generator, tolerance: float, samples: Any) -> None:
        """`samples` are texts and images."""
        assert package.vision
        self._vision = package.vision
        self._images, texts = images_and_others(samples)
        super().__init__(model, package, tolerance, sample_texts(texts, package))

    def _first_trials(self, package: Generator, samples: Sequence[list[int]]) -> list[Text]:
        first, *others = super()._first_trials(package, samples)
        shown = [("a made-up picture", each) for each in made_up_images(self._vision)]
        shown += [("the samples", each) for each in self._images]
        return [first, *(self._after(*each) for each in shown), *others]

    def _after(self, title: str, image: Image.Image) -> Text:
        image, prompt = self._vision.fitted(image), self._vision.about.example
        ids = list(map(int, self._vision.encode(prompt, [image])))
        if len(ids) >= self._context:
            raise PippinError(
                f"A prompt with an image of {image.width} x {image.height} takes {len(ids)} tokens,"
                f" and the context is {self._context}. Pass a larger context."
            )
        own = {*self._vision.about.image_tokens, *self._vision.about.block_tokens}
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
        images = [open_image(each.numpy()) for each in trial.images]
        inputs = self._vision.processor.for_model(self._model, trial.prompt, images)
        # In PaliGemma's token types, text that follows the prompt is 1.
        is_prefix = self._vision.about.bidirectional == "prompt"
        for name, types in inputs.items():
            if is_per_token(name):
                value = int(is_prefix or name == "attention_mask")
                added = ids.shape[1] - types.shape[1]
                inputs[name] = torch.nn.functional.pad(types, (0, added), value=value)
        return inputs | {"input_ids": ids}

    def _explain(self, trial: Text, package: Generator, worst: Any) -> str:
        if trial.images:
            return "With text_only=True, the package leaves images out."
        return super()._explain(trial, package, worst)


def made_up_images(vision: ImagePrompts, seed: int = 0) -> list[Image.Image]:
    """One for each encoder."""
    random = torch.Generator().manual_seed(seed)
    sizes = [each.size or _STRIP for each in vision.about.encoders]
    pixels = (picture((1, 3, height, width), random)[0] for width, height in sizes)
    return [Image.fromarray(each.permute(1, 2, 0).byte().numpy()) for each in pixels]


def images_and_others(samples: Any) -> tuple[list[Image.Image], list[Any]]:
    is_one = isinstance(samples, Image.Image)
    given = [] if samples is None else [samples] if is_one else list(listed(samples))
    return [open_image(x) for x in given if _is_image(x)], [x for x in given if not _is_image(x)]


def _is_id(name: str, value: Any) -> bool:
    return name.endswith(("_id", "_index")) and isinstance(value, int)


def _is_image(sample: Any) -> bool:
    is_file = isinstance(sample, Path) and sample.suffix.lower() in Image.registered_extensions()
    return is_file or isinstance(sample, Image.Image)
