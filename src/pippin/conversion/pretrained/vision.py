"""Vision models, with their image processor's normalization built in."""

from dataclasses import replace
from typing import Any

import numpy as np
import PIL.Image
import transformers
from torch import Tensor, nn

from pippin.capture.entries import Entry
from pippin.conversion.images import Image
from pippin.conversion.options import Options
from pippin.conversion.pretrained.defaults import as_classifier, with_defaults
from pippin.conversion.pretrained.text import carry, example_text, open_tokenizer
from pippin.errors import PippinError
from pippin.sources.checkpoint import Checkpoint

_SIDE = 256
_TRIAL_LEVELS = ((0, 256), (0, 256), (0, 32), (224, 256))
_MOST_LEVELS_OFF = 0.25


def vision_model(
    checkpoint: Checkpoint, model: Any, options: Options, args: tuple[Any, ...], kwargs: Any
) -> tuple[dict[str, Entry], Options]:
    example, options = _image_input(checkpoint, options)
    module, options = as_classifier(model, options)
    kind, takes_image = type(model).__name__, "pixel_values" in (options.images or {})
    if takes_image and kind.endswith("ForSemanticSegmentation") and model.config.num_labels > 1:
        options = with_defaults(options, labels=model.config.id2label, preview="segmentation")
    elif takes_image and kind.endswith("ForDepthEstimation"):
        options = with_defaults(options, preview="depth")
    entry = Entry(module, args, kwargs if args or kwargs else example, options.dynamic_shapes)
    return {"main": entry}, options


def dual_encoder(
    checkpoint: Checkpoint, model: Any, options: Options
) -> tuple[dict[str, Entry], Options]:
    """CLIP and its kin: one entry point for images and one for text."""
    options.forbid(["dynamic_shapes"], "both encoders have fixed shapes")
    image, options = _image_input(checkpoint, options)
    tokenizer, config = open_tokenizer(checkpoint, model, options), model.config.text_config
    call = {"padding": "max_length", "max_length": config.max_position_embeddings}
    options = carry(tokenizer, model, options, truncation=True, **call)
    text = example_text(tokenizer, config, 1, **call)
    entries = {
        "image": Entry(_Encoder(model, "get_image_features"), (), image),
        "text": Entry(_Encoder(model, "get_text_features"), (), text),
    }
    return entries, options


class _Encoder(nn.Module):
    def __init__(self, model: nn.Module, method: str) -> None:
        super().__init__()
        self.model, self.method = model, method
        self.eval()

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        features = getattr(self.model, self.method)(**inputs).pooler_output
        return {"embedding": nn.functional.normalize(features, dim=-1)}


def _image_input(checkpoint: Checkpoint, options: Options) -> tuple[dict[str, Tensor], Options]:
    """Scale and bias are measured on black and white, and checked on other colors."""
    checkpoint.fetch(["preprocessor_config.json", "processor_config.json"])
    processor = checkpoint.load(transformers.AutoImageProcessor)

    def process(pixels: Any) -> Tensor:
        picture = PIL.Image.fromarray(np.asarray(pixels, np.uint8))
        return processor(images=picture, return_tensors="pt")["pixel_values"].float()

    def quarters(colors: np.ndarray) -> np.ndarray:
        """What becomes of a picture in four colors, of shape (2, 2, 3), away from their edges."""
        tensor = process(colors.repeat(_SIDE // 2, 0).repeat(_SIDE // 2, 1))[0].permute(1, 2, 0)
        rows, columns = ([n // 4, n - 1 - n // 4] for n in tensor.shape[:2])
        return tensor[rows][:, columns].numpy()

    try:
        example = process(_picture())
    except Exception as error:  # Some want pairs, boxes or masks, and each says so in its own way.
        raise _does_more(processor) from error
    chosen, names = (
        options.images or {},
        {"pixel_values", (options.inputs or {}).get("pixel_values")},
    )
    # Images that are only outputs leave the input to the processor. With none, it is an array.
    if options.images is not None and (options.detector or not chosen or names & chosen.keys()):
        return {"pixel_values": example}, options
    if example.ndim == 4 and example.shape[:2] == (1, 3):
        bias, white = (quarters(np.full((2, 2, 3), level))[0, 0] for level in (0, 255))
        scale = (white - bias) / 255
        random = np.random.default_rng(0)
        # Dark and bright pictures show a processor that adapts to each.
        trials = np.stack([random.integers(*span, (2, 2, 3)) for span in _TRIAL_LEVELS])
        seen = np.stack([quarters(trial) for trial in trials])
        for color, pixels in (("RGB", trials), ("BGR", trials[..., ::-1])):
            if (abs(pixels * scale + bias - seen) < _MOST_LEVELS_OFF * abs(scale)).all():
                framing = _framing(processor, example, options)
                image = Image(scale.tolist(), bias.tolist(), color, framing)  # type: ignore[arg-type]
                images = {"pixel_values": image, **chosen}
                return {"pixel_values": example}, replace(options, images=images)
    raise _does_more(processor)


def _does_more(processor: Any) -> PippinError:
    return PippinError(
        f"{type(processor).__name__} does more than resize, scale and shift an image. In Python,"
        " give its output as the example: kwargs={'pixel_values': ...}."
    )


def _framing(processor: Any, example: Tensor, options: Options) -> str:
    """Resizing is the app's job, so the input's description says how."""
    height, width = example.shape[-2:]
    crops = getattr(processor, "do_center_crop", False) or getattr(processor, "crop_pct", None)
    size = "" if options.shapes or options.detector else f" to {width} x {height}"
    return f"The image, {'centre-cropped and ' if crops else ''}resized{size}"


def _picture() -> PIL.Image.Image:
    """Patches at several scales, which exercise a network more like a photograph than noise."""
    random = np.random.default_rng(0)
    layers = [
        np.asarray(
            PIL.Image.fromarray(random.integers(256, size=(n, n, 3), dtype=np.uint8)).resize(
                (_SIDE, _SIDE)
            )
        )
        for n in (3, 12, 64)
    ]
    return PIL.Image.fromarray(np.average(layers, axis=0, weights=(4, 2, 1)).astype(np.uint8))
