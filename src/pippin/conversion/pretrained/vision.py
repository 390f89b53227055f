"""Vision models, with their image processor's normalization built in."""

from typing import Any

import numpy as np
import PIL.Image
import torch
import transformers
from torch import Tensor, nn

from pippin.capture.entries import Entry
from pippin.conversion.images import Image
from pippin.conversion.options import Options
from pippin.conversion.pretrained.defaults import as_classifier, with_defaults
from pippin.conversion.pretrained.text import example_text
from pippin.errors import PippinError
from pippin.language.source import tokenizer_files
from pippin.sources.checkpoint import Checkpoint

_SIDE = 256


def vision_model(
    checkpoint: Checkpoint, model: Any, options: Options
) -> tuple[dict[str, Entry], Options]:
    example, options = _image_input(checkpoint, options)
    module, options = as_classifier(model, options)
    return {"main": Entry(module, (), example, options.dynamic_shapes)}, options


def dual_encoder(
    checkpoint: Checkpoint, model: Any, options: Options
) -> tuple[dict[str, Entry], Options]:
    """CLIP and its kin: one entry point for images and one for text."""
    options.forbid(["dynamic_shapes"], "both encoders have fixed shapes")
    image, options = _image_input(checkpoint, options)
    tokenizer = checkpoint.load(transformers.AutoTokenizer)
    options = with_defaults(options, attachments=tokenizer_files(tokenizer))
    length = model.config.text_config.max_position_embeddings
    text = example_text(tokenizer, padding="max_length", max_length=length)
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
    """Scale, bias and channel order are measured on plain colors, so any processor serves."""
    processor = checkpoint.load(transformers.AutoImageProcessor)

    def process(picture: PIL.Image.Image) -> Tensor:
        return processor(images=picture, return_tensors="pt")["pixel_values"].float()

    def centre(*color: int) -> Tensor:
        tensor = process(PIL.Image.new("RGB", (_SIDE, _SIDE), color))
        return tensor[0, :, tensor.shape[-2] // 2, tensor.shape[-1] // 2]

    example = process(_picture())
    if example.ndim == 4 and example.shape[:2] == (1, 3):
        bias = centre(0, 0, 0)
        scale = (centre(255, 255, 255) - bias) / 255
        probe = torch.tensor([40.0, 120.0, 200.0])
        seen = (centre(*probe.int().tolist()) - bias) / scale
        for color, expected in (("RGB", probe), ("BGR", probe.flip(0))):
            if torch.allclose(seen, expected, atol=0.1):
                image = Image(scale.tolist(), bias.tolist(), color, _framing(processor, example))  # type: ignore[arg-type]
                return {"pixel_values": example}, with_defaults(
                    options, images={"pixel_values": image}
                )
    raise PippinError(
        f"{type(processor).__name__} does more than resize, scale and shift an image. In Python,"
        " give its output as the example: kwargs={'pixel_values': ...}."
    )


def _framing(processor: Any, example: Tensor) -> str:
    """Resizing is the app's job, so the input's description says how."""
    height, width = example.shape[-2:]
    crops = getattr(processor, "do_center_crop", False) or getattr(processor, "crop_pct", None)
    return f"The image, {'centre-cropped and ' if crops else ''}resized to {width} x {height}"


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
