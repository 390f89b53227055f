"""Captures all that a model does to an image before its text model reads the result.

The model is called whole, on one prompt. Grids and masks are constants, so that the Python that
loops over them is traced away.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.utils.output_capturing import install_all_output_capturing_hooks

from pippin.capture.api import capture
from pippin.capture.program import Capture
from pippin.generation.processor import Inputs, pixels_of
from pippin.package.language_model import media_embeddings
from pippin.recipes.causal import with_own_weights
from pippin.recipes.interfaces import NAME, Recording, recording
from pippin.recipes.vision.known_shapes import KnownShapes
from pippin.recipes.vision.probe import (
    SCATTERS,
    Probe,
    Reached,
    before_calls,
    layers_of,
    stream_of,
    with_stream,
)


def capture_encoder(model: Any, inputs: Inputs, found: Probe) -> Capture:
    """From the pixels to the embeddings of the image's tokens, and what later layers add."""
    model = with_own_weights(model, "sdpa" if model._supports_sdpa else "eager", NAME)
    _install_capturing_hooks(model)
    text_model, whole_forward = model.get_submodule(found.text_model), model.forward
    readers = [model.get_submodule(path) for path in found.additions]
    slots = found.slots.nonzero()[:, 0].tolist()
    # With nothing in the residual stream, a layer is given just what is added to it.
    for layer in layers_of(text_model):
        layer.forward = lambda *args, **kwargs: torch.zeros_like(stream_of(args, kwargs))

    def forward(**pixels: Tensor) -> dict[str, Tensor]:
        rows = _ImageRows(slots, pixels)
        results: dict[str, Tensor] = {}

        def keep(stream: Tensor) -> None:
            results[media_embeddings(len(results))] = rows.of(stream)
            if len(results) > len(readers):
                raise Reached

        def enter(module: nn.Module, args: Any, kwargs: Any) -> Any:
            keep(stream := stream_of(args, kwargs))
            return with_stream(args, kwargs, torch.zeros_like(stream))

        with (
            before_calls([model.get_submodule(found.entry)], enter),
            before_calls(readers, lambda _, *call: keep(stream_of(*call))),
            suppress(Reached),
            KnownShapes(),
            rows,
        ):
            whole_forward(**inputs | pixels, use_cache=False)
        return results

    model.forward = forward
    with recording(Recording(0)):
        return capture(model, (), pixels_of(inputs))


def _install_capturing_hooks(model: Any) -> None:
    """transformers would do it in the first call, and a trace must not change the model."""
    for module in model.modules():
        # Those that an earlier call left would record each layer twice.
        for key, hook in list(module._forward_hooks.items()):
            if getattr(hook, "__name__", "") == "output_capturing_hook":
                del module._forward_hooks[key]
    install_all_output_capturing_hooks(model)


class _ImageRows(TorchFunctionMode):
    """Takes the image's rows from a text's embeddings, if it can from before they were merged."""

    def __init__(self, rows: list[int], pixels: dict[str, Tensor]) -> None:
        super().__init__()
        self._rows = rows
        self._sizes = {x.numel() for x in pixels.values()}
        self._merged = self._source = torch.empty(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.eq, Tensor.__eq__) and self._is_test_for_padding(*args):
            return torch.zeros(args[0].shape, dtype=torch.bool)
        result = func(*args, **kwargs or {})
        if func in SCATTERS and len(args) == 3:
            self._merged, self._source = result, args[2]
        return result

    def of(self, stream: Tensor) -> Tensor:
        shape = torch.Size((1, len(self._rows), stream.shape[-1]))
        if stream is self._merged and self._source.numel() == shape.numel():
            return self._source.reshape(shape)
        first, last = self._rows[0], self._rows[-1]
        return stream[:, first : last + 1] if last - first < shape[1] else stream[:, self._rows]

    def _is_test_for_padding(self, x: Tensor, other: Any) -> bool:
        """Models drop the images of zeros that pad a batch. One image alone has none."""
        return x.is_floating_point() and x.numel() in self._sizes and repr(other) == "0.0"
