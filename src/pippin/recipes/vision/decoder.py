"""Captures a text model so that images' embeddings and positions are inputs, an entry a token."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from pippin.capture.nodes import new_placeholder
from pippin.graph.decoder import BIDIRECTIONAL, Decoder
from pippin.graph.ops.attention import cached_attention
from pippin.graph.ops.tokenwise import at_positions
from pippin.package.language_model import (
    MEDIA_MASK,
    ROTARY_POSITIONS,
    InputRole,
    media_embeddings,
)
from pippin.recipes import causal
from pippin.recipes.interfaces import Uncacheable
from pippin.recipes.vision.probe import Probe, arguments_by_name, stream_of, with_stream

aten = torch.ops.aten


@torch.library.custom_op("pippin::given", mutates_args=())
def _given(tokens: Tensor, name: str, width: int) -> Tensor:
    """Stands for a tensor of shape (1, length, width) that the trace does not compute."""
    return tokens.new_zeros(*tokens.shape[:2], width, dtype=torch.float32)


@_given.register_fake
def _(tokens: Tensor, name: str, width: int) -> Tensor:
    return tokens.new_empty(*tokens.shape[:2], width, dtype=torch.float32)


given = torch.ops.pippin.given.default


def capture_decoder(model: Any, found: Probe, context: int) -> Decoder:
    model = causal.with_own_weights(model, "eager")
    _take_embeddings(model, found)
    tables = _take_rotations(model, found, context)
    decoder = causal.trace(causal.for_text(model), context)
    for node in decoder.calls_of(given):
        name = str(node.args[1])
        if name in tables:
            node.replace_all_uses_with(_looked_up(decoder, node, tables[name]))
        else:
            role: InputRole = "media_mask" if name == MEDIA_MASK else "media_embeddings"
            node.replace_all_uses_with(_input(decoder, name, role, node.meta["val"]))
    decoder.prune()
    _mark_bidirectional(decoder, found)
    return decoder


def _take_embeddings(model: Any, found: Probe) -> None:
    def merge(module: Any, args: Any, kwargs: Any) -> Any:
        if (ids := arguments_by_name(module, args, kwargs).get("input_ids")) is not None:
            embedded = module.get_input_embeddings()(ids)
            args, kwargs = (), kwargs | {"input_ids": None, "inputs_embeds": embedded}
        text = stream_of(args, kwargs)
        kept = text * (1 - given(text, MEDIA_MASK, 1))
        return with_stream(args, kwargs, _plus_embeddings(kept, 0))

    def adding(number: int) -> Callable[..., Any]:
        def add(module: Any, args: Any, kwargs: Any) -> Any:
            return with_stream(args, kwargs, _plus_embeddings(stream_of(args, kwargs), number))

        return add

    hooks = [merge, *map(adding, range(1, len(found.additions) + 1))]
    for path, hook in zip([found.entry, *found.additions], hooks, strict=True):
        model.get_submodule(path).register_forward_pre_hook(hook, with_kwargs=True)


def _plus_embeddings(stream: Tensor, number: int) -> Tensor:
    return stream + given(stream, media_embeddings(number), stream.shape[-1])


def _take_rotations(model: Any, found: Probe, context: int) -> dict[str, Tensor]:
    """Makes rotary modules give stand-ins, and returns the table that each stands for.

    Each channel follows one axis. So a table has shape (axes, context, channels), with zeros in the
    channels of other axes, and the sum of a row from each axis is what the module gives.
    """
    axes = 0 if found.positions is None else len(found.positions)
    tables: dict[str, Tensor] = {}
    names: dict[nn.Module, dict[Any, list[str]]] = {}
    causal.fix_rotary_frequencies(model, context)
    for path, others in sorted(found.rotations):
        module = model.get_submodule(path)
        positions = torch.arange(context).expand(axes, 1, context)
        alone = (positions * mask[:, None, None] for mask in torch.eye(axes, dtype=torch.long))
        with torch.no_grad():
            results = [module(torch.zeros(()), each, *others) for each in (positions, *alone)]
        for whole, *by_axis in zip(*results, strict=True):
            if whole.shape[:-1] != (1, context):
                raise Uncacheable("its rotary positions on several axes have an unknown form")
            errors = torch.stack([(each - whole)[0].abs().amax(0) for each in by_axis])
            is_own = errors.argmin(0) == torch.arange(axes)[:, None]
            tables[name := f"rotation{len(tables)}"] = whole * is_own[:, None]
            names.setdefault(module, {}).setdefault(others, []).append(name)

    def standing_in(module: nn.Module) -> Callable[..., Any]:
        signature, own = inspect.signature(module.forward), names[module]

        def forward(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
            stream, _, *others = signature.bind(*args, **kwargs).arguments.values()
            return tuple(given(stream, name, widths[name]) for name in own[tuple(others)])

        return forward

    widths = {name: table.shape[-1] for name, table in tables.items()}
    for module in names:
        module.forward = standing_in(module)
    return tables


def _looked_up(decoder: Decoder, node: fx.Node, table: Tensor) -> fx.Node:
    ids = decoder.ids.meta["val"]
    example = ids.new_empty(*ids.shape, len(table), dtype=torch.int32)
    positions = _input(decoder, ROTARY_POSITIONS, "rotary_positions", example)
    row = decoder.call(node, aten.select.int, positions, 0, 0, example=example[0])
    total = None
    for axis, part in enumerate(table):
        index = decoder.call(node, aten.select.int, row, 1, axis, example=example[0, :, 0])
        found = decoder.call(node, at_positions, decoder.constant(part[None]), 1, index)
        total = found if total is None else decoder.call(node, aten.add.Tensor, total, found)
    assert total is not None
    return total


def _input(decoder: Decoder, name: str, role: InputRole, example: Tensor) -> fx.Node:
    if name not in decoder.roles:
        decoder.capture.inputs[name] = new_placeholder(decoder.graph, name, example)
        decoder.roles[name] = role
    return decoder.capture.inputs[name]


def _mark_bidirectional(decoder: Decoder, found: Probe) -> None:
    if not any(found.looks_ahead):
        return
    calls = decoder.calls_of(cached_attention)
    if len(found.looks_ahead) != len(calls) or calls != decoder.stateful_calls():
        raise Uncacheable("an image's tokens see later ones, in a model with recurrent layers")
    for call, looks_ahead, first in zip(calls, found.looks_ahead, found.first_seen, strict=True):
        mask: Any = call.args[3]
        if not mask.first[: len(first)].equal(first[: decoder.context]):
            raise Uncacheable("an image's tokens see each other beyond its sliding window")
        call.meta = call.meta | {BIDIRECTIONAL: looks_ahead}
