"""Finds how an image enters a model's text, by watching one call that does no arithmetic."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pippin.errors import PippinError
from pippin.generation.processor import Inputs
from pippin.recipes.causal import private_copy
from pippin.recipes.interfaces import Uncacheable

SCATTERS = (Tensor.masked_scatter, torch.masked_scatter)


class Reached(Exception):
    """Ends a call of the model, once it has shown what was wanted."""


@dataclass
class Probe:
    """Modules are named by their paths."""

    text_model: str = ""
    entry: str = ""
    """What is given the merged embeddings: the text model, or else its first layer."""
    slots: Tensor = field(default_factory=lambda: torch.zeros(0))
    """For each token, whether its embedding comes from the image."""
    additions: list[str] = field(default_factory=list)
    """The layers to whose input more of the image's features are added."""
    positions: Tensor | None = None
    """Of shape (axes, tokens), if rotary positions have several axes."""
    rotations: set[tuple[str, tuple[Any, ...]]] = field(default_factory=set)
    """The modules that take those positions, each with the other arguments of a call."""
    last_seen: list[Tensor] = field(default_factory=list)
    """For each call of a layer, the last token that each token sees."""
    first_seen: list[Tensor] = field(default_factory=list)

    @property
    def looks_ahead(self) -> list[bool]:
        return [bool((last > torch.arange(len(last))).any()) for last in self.last_seen]

    @property
    def ends(self) -> Tensor:
        """The last token that each token sees in any layer."""
        return torch.stack([torch.arange(len(self.slots)), *self.last_seen]).amax(0)


def layers_of(text_model: nn.Module) -> list[nn.Module]:
    if isinstance(layers := getattr(text_model, "layers", None), nn.ModuleList):
        return list(layers)
    lists = (each for each in text_model.modules() if isinstance(each, nn.ModuleList))
    return list(max(lists, key=lambda each: sum(x.numel() for x in each.parameters()), default=[]))


def stream_readers(text_model: nn.Module) -> list[nn.Module]:
    """The layers, and the norm after them."""
    return [*layers_of(text_model), *filter(None, [getattr(text_model, "norm", None)])]


def arguments_by_name(module: nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs


def stream_of(args: Any, kwargs: Any) -> Any:
    """The embeddings or the hidden states in a call of a text model, a layer or a norm."""
    return kwargs.get("inputs_embeds", args[0] if args else kwargs.get("hidden_states"))


def with_stream(args: Any, kwargs: Any, stream: Tensor) -> tuple[Any, Any]:
    for name in kwargs.keys() & {"inputs_embeds", "hidden_states"}:
        return args, kwargs | {name: stream}
    return (stream, *args[1:]), kwargs


@contextmanager
def before_calls(modules: Any, hook: Callable[..., Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield


def outline(model: Any) -> Any:
    """A copy whose weights take no memory. They are ones, but zeros where text is embedded."""
    table = model.get_input_embeddings().weight
    blanks = {
        weight: nn.Parameter(torch.tensor(float(weight is not table)).expand(weight.shape), False)
        for weight in model.parameters()
    }
    return private_copy(model, blanks, "sdpa", "eager").float()


def probe(model: Any, inputs: Inputs) -> Probe:
    """`model` is an `outline`, and `inputs` are of a prompt that ends with text."""
    watcher = _Watcher(model, inputs["input_ids"][0])
    models = [each for each in model.modules() if isinstance(each, transformers.PreTrainedModel)]
    with (
        watcher.hooks,
        before_calls(models[1:], watcher.enter_model),
        before_calls(layers_of(model.base_model)[:1], watcher.enter_layer),
        watcher,
        torch.no_grad(),
    ):
        try:
            model(**inputs, use_cache=False)
        except Reached:
            pass
        except Uncacheable:
            raise
        except Exception as error:  # The model's own code may raise anything.
            raise PippinError(
                f"{type(model).__name__} fails in transformers itself, on what its processor makes"
                f" ({type(error).__name__}: {error}). Check that they belong together."
            ) from error
    if not watcher.found.slots.any():
        raise Uncacheable(
            "its images enter the text in another way than as the embeddings of an image token,"
            " such as by cross-attention"
        )
    return watcher.found


class _Watcher(TorchFunctionMode):
    def __init__(self, model: Any, ids: Tensor) -> None:
        super().__init__()
        self.found, self.hooks = Probe(), ExitStack()
        self._ids, self._paths = ids, {module: path for path, module in model.named_modules()}
        self._replaced = ids == (getattr(model.config, "image_token_id", None) or -1)
        self._base = model.base_model
        self._stream: Tensor | None = None
        """What the last layer gave."""
        self._has_scattered = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear:
            return torch.ones(*args[0].shape[:-1], args[1].shape[0])
        if func is F.scaled_dot_product_attention and len(args) > 2:
            batch = max(len(args[0]), len(args[2]))  # Learned queries may serve a whole batch.
            return torch.ones(batch, *args[0].shape[1:-1], args[2].shape[-1])
        if func in SCATTERS and args[0].shape[:-1] == (1, len(self._ids)):
            self._has_scattered = True
            self._replaced = self._replaced | args[1].expand_as(args[0])[0, :, 0]
        return func(*args, **kwargs or {})

    def enter_layer(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        """Chameleon has no text model of its own, and merges just before its layers."""
        if self._has_scattered and not self.found.entry:
            self._enter(self._base, layer, stream_of(args, kwargs))

    def enter_model(self, module: Any, args: Any, kwargs: Any) -> None:
        """The text model is the innermost that is given the prompt's embeddings."""
        self._enter(module, module, kwargs.get("inputs_embeds"))

    def _enter(self, module: nn.Module, entry: nn.Module, embeddings: Tensor | None) -> None:
        if embeddings is None or embeddings.shape[:-1] != (1, len(self._ids)):
            return
        self.hooks.close()
        slots = (embeddings[0] != embeddings[0, -1]).any(-1) | self._replaced
        self.found, self._has_scattered = (
            Probe(self._paths[module], self._paths[entry], slots),
            False,
        )
        rotary = [each for each in module.modules() if "Rotary" in type(each).__name__]
        self.hooks.enter_context(before_calls(rotary, self._rotate))
        self.hooks.enter_context(before_calls(stream_readers(module), self._read))
        self.hooks.enter_context(before_calls(layers_of(module), self._attend))
        self.hooks.enter_context(module.register_forward_hook(self._leave))
        for layer in layers_of(module):
            self.hooks.enter_context(layer.register_forward_hook(self._write))

    def _rotate(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        _, positions, *others = arguments_by_name(module, args, kwargs).values()
        if isinstance(positions, Tensor) and positions.ndim == 3 and len(positions) > 1:
            self.found.positions = positions[:, 0]
            self.found.rotations.add((self._paths[module], tuple(others)))

    def _read(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        given, before = stream_of(args, kwargs), self._stream
        if before is None:
            is_added = self._has_scattered
        else:
            is_comparable = given.shape == before.shape and given.ndim == 3
            is_added = is_comparable and (given != before)[0].any(-1).equal(self.found.slots)
        if is_added:
            self.found.additions.append(self._paths[module])

    def _attend(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        given = arguments_by_name(module, args, kwargs)
        for name in given.keys() & inspect.signature(module.forward).parameters:
            if "token_type" in name and given[name] is not None:
                raise Uncacheable(f"its layers treat an image's tokens differently, by `{name}`")
        mask = given.get("attention_mask")
        last = torch.arange(len(self._ids))
        first = torch.zeros_like(last)
        if isinstance(mask, Tensor) and mask.ndim == 4:
            seen = mask[0, 0] if mask.dtype == torch.bool else mask[0, 0] > -1
            first, last = seen.int().argmax(-1), (seen * last).amax(-1)
        self.found.first_seen.append(first)
        self.found.last_seen.append(last)

    def _write(self, module: nn.Module, args: Any, result: Any) -> None:
        self._stream = (result if isinstance(result, Tensor) else result[0]).clone()

    def _leave(self, *_: Any) -> None:
        raise Reached
