"""The recipe for a causal language model.

It captures one pass over a whole text, with no cache, through transformers' own interfaces.
Attention and scans become graph ops, to which a layout gives state.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from pippin.capture.api import capture
from pippin.capture.nodes import operator_of
from pippin.capture.origins import refusal_of
from pippin.capture.program import Capture, Weight
from pippin.capture.quantized import plain
from pippin.errors import PippinError, Refusal, Refused
from pippin.graph.decoder import Decoder
from pippin.graph.masks import Mask, from_function
from pippin.graph.ops.attention import attend, cached_attention
from pippin.graph.passes.incremental import make_incremental
from pippin.graph.passes.mixing import OWN_MASK, WITHOUT_CACHE
from pippin.graph.passes.relative_bias import relative_operands
from pippin.graph.passes.simplify import simplify
from pippin.quiet import quietly
from pippin.recipes.bundle import Bundle
from pippin.recipes.interfaces import (
    NAME,
    RECORDING,
    ReachedLayer,
    Recording,
    Uncacheable,
    numbered_mask,
    recording,
)
from pippin.recipes.kernels import swapped_kernels
from pippin.recipes.source import Source
from pippin.sources.missing import require_none_missing
from pippin.sources.notices import notify

_EXAMPLE_TOKENS = 3
_NO_KNOWN_LAYERS = "it is recurrent, or attends, in a way that Pippin has no state for"


def bundle(source: Source, context: int) -> Bundle:
    for sense in source.towers():
        notify(f"The package takes only text: it leaves out this model's {sense} tower.")
    return Bundle.of(source, [trace(for_text(source.model), context)])


def for_text(model: Any) -> Any:
    """The part of a model that continues plain text. BLIP-2 itself needs an image."""
    pixels = inspect.signature(model.forward).parameters.get("pixel_values")
    needs_pixels = pixels is not None and pixels.default is pixels.empty
    return getattr(model, "language_model", model) if needs_pixels else model


def trace(model: transformers.PreTrainedModel, context: int) -> Decoder:
    try:
        return _trace(model, context, NAME)
    except _OwnAttention:
        try:
            return _trace(model, context, "eager")
        except Refused as refused:
            if any(each.op == type(model).__name__ for each in refused.refusals):
                raise
            causes = [replace(each, cure="") for each in refused.refusals]
            unknown = uncacheable(model, _NO_KNOWN_LAYERS).refusals
            raise Refused([*unknown, *causes], WITHOUT_CACHE) from None
    except Refused as refused:
        # What a model does to its mask may be plain in its manual attention.
        with suppress(PippinError):
            return _trace(model, context, "eager")
        raise refused from None


def _trace(model: transformers.PreTrainedModel, context: int, attention: str) -> Decoder:
    with weightless(model, attention) as (copied, restore_weights):
        decoder = _capture(copied, context, attention)
    restore_weights(decoder.capture)
    finish_decoder(decoder, model)
    return decoder


@contextmanager
def weightless(model: Any, attention: str) -> Iterator[tuple[Any, Callable[[Capture], None]]]:
    """A copy to trace, and a function that gives its captures the model's own weights.

    The copy has float32 weights of the right shapes, which take no memory.
    """
    blanks = {weight: _blank(weight) for weight in model.parameters()}

    def restore_weights(captured: Capture) -> None:
        real = {blank.data_ptr(): weight for weight, blank in blanks.items()}
        for node, (name, tensor) in captured.weights.items():
            if (weight := real.get(tensor.data_ptr())) is not None:
                require_none_missing([weight] if node.users else [])
                captured.weights[node] = Weight(name, plain(weight.detach()).cpu())

    with refusing(model), quietly(), swapped_kernels(model):
        yield private_copy(model, blanks, attention, NAME).float(), restore_weights


@contextmanager
def refusing(model: Any) -> Iterator[None]:
    """Turns `Uncacheable` into a refusal of this model."""
    try:
        yield
    except Uncacheable as problem:
        raise uncacheable(model, *problem.args) from None


def finish_decoder(decoder: Decoder, model: Any) -> None:
    make_incremental(decoder)
    if not decoder.stateful_calls():
        raise uncacheable(model, _NO_KNOWN_LAYERS)


def uncacheable(model: Any, reason: str, cure: str = "") -> Refused:
    refusal = Refusal(type(model).__name__, reason, cure=cure, code="uncacheable")
    return Refused([refusal], "" if cure else WITHOUT_CACHE)


def _capture(model: Any, context: int, attention: str) -> Decoder:
    fix_rotary_frequencies(model, context)
    masks = _masks(model, context) if attention == NAME else []
    lengths = ({1: torch.export.Dim("length", min=1, max=context)},)
    with recording(Recording(context)):
        captured = capture(_as_text_pass(model), (_example(_EXAMPLE_TOKENS),), None, lengths)
    for branch in captured.graph.find_nodes(op="call_function", target=torch.ops.higher_order.cond):
        reason = "it branches on the text, so a token's way may depend on those after it"
        raise Refused([refusal_of(branch, reason, "", "data-dependent")], WITHOUT_CACHE)
    decoder = Decoder(captured, context)
    simplify(decoder)
    _attach_masks(decoder, masks)
    return decoder


def _attach_masks(decoder: Decoder, masks: list[Mask | None]) -> None:
    """Attention under a mask that transformers made, or under none, can be cached."""
    causal = Mask(torch.zeros(decoder.context, dtype=torch.long))
    for node in decoder.calls_of(attend):
        arguments: Any = node.args
        query, key, value, given, *options = arguments
        relative = None
        if operator_of(given) is torch.ops.aten.add and (
            relative := relative_operands(decoder, given.args[1])
        ):
            given = given.args[0]
        if given is None or getattr(given, "target", None) is numbered_mask:
            if given is not None and given.args[1] >= len(masks):
                raise Uncacheable("it makes a mask from what its layers have computed")
            mask = causal if given is None else masks[given.args[1]]
            if mask is None:
                raise Uncacheable(
                    "its mask lets tokens see something other than a run of tokens that ends with"
                    " their own"
                )
            node.target = cached_attention
            arguments = query, key, value, decoder.intern(mask), *options[:3], relative
            node.args = arguments
    decoder.prune()
    if users := [user for mask in decoder.calls_of(numbered_mask) for user in mask.users]:
        raise Refused(
            [refusal_of(user, OWN_MASK, "", "uncacheable") for user in users], WITHOUT_CACHE
        )


def private_copy(model: Any, weights: Mapping[Any, Tensor], attention: str, experts: str) -> Any:
    """The model with `weights` for its parameters, and all else copied: the user's is untouched."""
    model = copy.deepcopy(model, {id(old): new for old, new in weights.items()}).eval().cpu()
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), transformers.PreTrainedConfig):
            config._attn_implementation, config._experts_implementation = attention, experts
    return model


def with_own_weights(model: Any, attention: str, experts: str = "eager") -> Any:
    """A private copy that shares the model's weights."""
    weights = {x: nn.Parameter(plain(x.detach()).cpu(), False) for x in model.parameters()}
    return private_copy(model, weights, attention, experts)


def _blank(weight: Tensor) -> nn.Parameter:
    dtype = torch.float32 if weight.is_floating_point() else weight.dtype
    blank = torch.zeros((), dtype=dtype).expand(weight.shape).detach()
    return nn.Parameter(blank, requires_grad=False)


def _as_text_pass(model: Any) -> nn.Module:
    """From ids to logits. A wrapper would do as well, but would lengthen every module's path."""
    whole_forward = model.forward

    def forward(input_ids: Tensor) -> Tensor:
        RECORDING.get().mask_functions.clear()
        return whole_forward(input_ids=input_ids, use_cache=False, return_dict=True).logits

    model.forward = forward
    return model


def _example(tokens: int) -> Tensor:
    return torch.ones(1, tokens, dtype=torch.long)


class _OwnAttention(Exception):
    """The model never calls the attention function that it is given."""


def _masks(model: Any, context: int) -> list[Mask | None]:
    """In the order that the model makes them."""
    try:
        return [from_function(each, context) for each in _probe(model, _EXAMPLE_TOKENS, context)]
    except IndexError:  # The function reads a table with an entry for each token of the example.
        return [from_function(each, context) for each in _probe(model, context, context)]


def _probe(model: Any, tokens: int, context: int) -> list[Callable[..., Tensor]]:
    """Runs the model up to its first attention or scan, by when it has made all its masks."""
    with recording(Recording(context, is_probe=True)) as probe, torch.no_grad():
        try:
            model(input_ids=_example(tokens), use_cache=False)
        except ReachedLayer:
            return probe.mask_functions
        except Exception:  # Models that attend by themselves are not ready for this implementation.
            pass
    raise _OwnAttention


def fix_rotary_frequencies(model: Any, context: int) -> None:
    """Dynamic and long RoPE change every angle once a text passes a length, and only then."""

    def fixed(module: Any, kind: str, layer_type: str | None = None) -> str:
        if "dynamic" in kind:
            limit = module.original_max_seq_len
        elif kind == "longrope":
            settings = module.config.rope_parameters
            limit = settings.get(layer_type, settings)["original_max_position_embeddings"]
        else:
            return kind
        if context > limit:
            raise Uncacheable(
                f"its {kind} RoPE changes the angles of earlier tokens once a text passes {limit}"
                " tokens, which cached keys cannot follow",
                f"Pass a context of at most {limit}.",
            )
        prefix = f"{layer_type}_" if layer_type else ""
        setattr(module, f"{prefix}inv_freq", getattr(module, f"{prefix}original_inv_freq").clone())
        return "default"

    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        if isinstance(kinds, str):
            module.rope_type = fixed(module, kinds)
        elif isinstance(kinds, dict):
            module.rope_type = {layer: fixed(module, kind, layer) for layer, kind in kinds.items()}
