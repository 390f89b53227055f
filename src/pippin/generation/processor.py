"""transformers' own preprocessing of prompts and their images or sound, rebuilt from its settings.

The settings only choose among the classes that transformers ships, so no code comes with them.
"""

import hashlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pippin.errors import PippinError
from pippin.generation import voxtral
from pippin.generation.text import Text
from pippin.quiet import quietly

Inputs = dict[str, Any]
"""The keyword arguments of a call of the source model."""
EXTRACTORS = ("feature_extractor", "audio_processor")
"""The names that processors have for what prepares sound."""


class _Absent:
    """Stands for a video or audio processor, some of whose settings are read but never used."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


class Processor:
    def __init__(self, settings: Mapping[str, Any], tokenizer: Any) -> None:
        """`settings` are those of a processor_config.json. It takes images, or else sound."""
        try:
            self._build(settings, tokenizer)
        except PippinError:
            raise
        except Exception as error:  # Such as for a setting that is wrong, or a library it lacks.
            raise PippinError(f"transformers cannot make this model's processor: {error}") from None

    def _build(self, settings: Mapping[str, Any], tokenizer: Any) -> None:
        kind = _shipped(settings["processor_class"])
        given: dict[str, Any] = dict.fromkeys(kind.get_attributes(), _Absent())
        with quietly():
            self.extractor: Any = None
            if "image_processor" in settings:
                given["image_processor"] = _image_processor(settings)
            else:
                self.extractor = feature_extractor(**settings["feature_extractor"])
                given |= dict.fromkeys(EXTRACTORS, self.extractor)
            given |= {"tokenizer": tokenizer, "chat_template": None, "audio_tokenizer": None}
            taken = inspect.signature(kind.__init__).parameters
            self.inner = kind.__new__(kind)
            self.inner.check_argument_for_proper_class = lambda *_: None
            self.inner.__init__(**{k: v for k, v in {**settings, **given}.items() if k in taken})

    @staticmethod
    def carried(settings: Mapping[str, Any], text: Text) -> "Processor":
        """With the tokenizer that a package carries."""
        import transformers

        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=text.tokenizer, **text.special_tokens
        )
        return Processor(settings, tokenizer)

    def __call__(self, text: str, media: Sequence[Any], **options: Any) -> Inputs:
        """`media` are images, or arrays of samples."""
        if self.extractor:
            options |= {"audio": [*media], "sampling_rate": self.extractor.sampling_rate}
        else:
            options["images"] = [*media]
        if starts_with_bos(text, self.inner.tokenizer.bos_token):
            options["add_special_tokens"] = False
        processor = (
            voxtral.VoxtralProcessor(self.inner) if voxtral.is_its(self.inner) else self.inner
        )
        return _called(processor, text=[text], **options)

    def for_model(self, model: Any, text: str, media: Sequence[Any]) -> Inputs:
        """With the token types that the model takes, which some processors give only if asked."""
        taken = inspect.signature(model.forward).parameters
        options = {"return_mm_token_type_ids": True} if "mm_token_type_ids" in taken else {}
        # VibeVoice would add noise to what it hears.
        return self(text, media, **options) | ({"sample": False} if "sample" in taken else {})


def source_processor(
    settings: Mapping[str, Any], text: Text, takes_text: bool
) -> Callable[..., Inputs]:
    """From a picture and a prompt to an encoder's inputs."""
    if takes_text:
        both = Processor.carried(settings, text)
        return lambda image, prompt: both(prompt or " ", [image])
    # A processor may have defaults that override its image processor's settings.
    if text.has_tokenizer and settings["processor_class"].endswith("Processor"):
        alone = Processor.carried(settings, text).inner
    else:
        with quietly():
            alone = _image_processor(settings)
    return lambda image, _: _called(alone, images=[image])


def _image_processor(settings: Mapping[str, Any]) -> Any:
    own = dict(settings["image_processor"])
    name = own.pop("image_processor_type").removesuffix("Fast").removesuffix("Pil")
    # As in transformers, Pillow's is for where there is no torchvision.
    return _shipped(name, f"{name}Pil")(**own)


def _called(processor: Any, **given: Any) -> Inputs:
    try:
        with quietly():
            made = processor(**given, return_tensors="pt")
    except Exception as error:  # Each processor has its own way to say what it cannot take.
        name = type(processor).__name__
        raise PippinError(f"{name} cannot prepare this prompt: {error}") from None
    inputs = {name: x for name, x in made.items() if name != "labels"}
    return inputs | {name: x.float() for name, x in pixels_of(inputs).items()}


def starts_with_bos(text: str, bos_token: str | None) -> bool:
    """transformers' processors add special tokens to any other chat."""
    return bos_token is not None and text.startswith(bos_token)


def pixels_of(inputs: Inputs) -> dict[str, Tensor]:
    return {
        name: x
        for name, x in inputs.items()
        if isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 1
    }


def is_per_token(name: str) -> bool:
    return name in ("input_ids", "attention_mask") or name.endswith("token_type_ids")


def geometry_of(inputs: Inputs) -> str:
    """A digest of all that the model learns of an image but its pixels: shapes, grids and masks."""
    pixels = pixels_of(inputs)
    facts = [
        (name, [*x.shape] if name in pixels else x.tolist() if isinstance(x, Tensor) else x)
        for name, x in sorted(inputs.items())
        if not is_per_token(name) and name != "sample"
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def tiles_of(inputs: Inputs) -> list[Inputs]:
    """The inputs of each tile alone. Empty unless the image is a stack of (3, height, width)."""
    shape = next(iter(pixels_of(inputs).values())).shape
    stack, own = shape[:-3], {name: x for name, x in inputs.items() if not is_per_token(name)}
    if shape[-3:-2] != (3,) or not stack:
        return []
    if any(not isinstance(x, Tensor) or x.shape[: len(stack)] != stack for x in own.values()):
        return []
    tiles = {name: x.flatten(0, len(stack) - 1) for name, x in own.items()}
    return [
        {name: x[(number, *[None] * len(stack))] for name, x in tiles.items()}
        for number in range(torch.Size(stack).numel())
    ]


def feature_extractor(feature_extractor_type: str, **settings: Any) -> Any:
    try:
        return _shipped(feature_extractor_type)(**settings)
    except ImportError:
        raise _needs(feature_extractor_type, "torchaudio") from None


def _needs(name: str, library: str) -> PippinError:
    return PippinError(
        f"transformers' {name} needs {library}. Install the one that suits your PyTorch."
    )


def _shipped(*names: str) -> Any:
    """The first of these classes that transformers has, and can use here."""
    import transformers  # It takes seconds, which a prompt with no image does not wait for.

    bases = (
        *(transformers.ProcessorMixin, transformers.ImageProcessingMixin),
        transformers.SequenceFeatureExtractor,
    )
    kinds = [getattr(transformers, x, None) for x in names if "Processor" in x or "Extractor" in x]
    for kind in kinds:
        if isinstance(kind, type) and issubclass(kind, bases):
            return kind
    if any(getattr(kind, "is_dummy", False) for kind in kinds):
        raise _needs(names[0], "torchaudio" if "Extractor" in names[0] else "torchvision")
    raise PippinError(f"This version of transformers has no {names[0]}.")
