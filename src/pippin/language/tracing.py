"""Captures one pass over a whole text, with no cache, through transformers' own interfaces.

Everything but attention then treats tokens one by one, or depends on their positions alone. That
is checked, and it is what lets a layout run the same graph on any stretch of a longer text.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from pippin.capture.api import capture
from pippin.capture.program import Weight
from pippin.capture.quantized import plain
from pippin.errors import PippinError, Refusal, Refused
from pippin.language import rewrites
from pippin.language.attention import ATTENTION, MASK, opaque_attention
from pippin.language.experts import every_expert
from pippin.language.graph import TextGraph
from pippin.language.masks import from_function
from pippin.language.mixing import WITHOUT_CACHE, require_tokenwise
from pippin.language.spelled_out import replace_spelled_out
from pippin.language.tables import tabulate_positions
from pippin.lowering import Unsupported
from pippin.quiet import quietly

_NAME = "pippin"
_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention", "conv"}
_NO_PLAIN_ATTENTION = "it is recurrent, or attends in a way that no cache of keys and values serves"


def trace(model: transformers.PreTrainedModel, context: int) -> TextGraph:
    transformers.AttentionInterface.register(_NAME, _attention)
    transformers.AttentionMaskInterface.register(_NAME, _mask)
    ExpertsInterface.register(_NAME, every_expert)
    try:
        return _trace(model, context, _NAME)
    except _OwnAttention:
        refusals = _refused(model, _NO_PLAIN_ATTENTION).refusals
        try:
            return _trace(model, context, "eager")
        except Refused as refused:
            causes = [replace(each, cure="") for each in refused.refusals]
            raise Refused(dict.fromkeys([*refusals, *causes]), WITHOUT_CACHE) from None
    except Refused as refused:
        # What a model does to its mask may be plain once attention is spelled out.
        with suppress(PippinError):
            return _trace(model, context, "eager")
        raise refused from None


def _trace(model: transformers.PreTrainedModel, context: int, attention: str) -> TextGraph:
    # Tracing sees float32 weights of the right shapes, which take no memory.
    blanks = {weight: _blank(weight) for weight in model.parameters()}
    try:
        with quietly():
            copied = private_copy(model, blanks, attention, _NAME).float()
            text = _capture(copied, context, attention)
    except Unsupported as problem:
        raise _refused(model, problem.reason, problem.cure) from None
    weights = {blank.data_ptr(): plain(weight.detach()).cpu() for weight, blank in blanks.items()}
    for node, (name, tensor) in text.capture.weights.items():
        text.capture.weights[node] = Weight(name, weights.get(tensor.data_ptr(), tensor))
    rewrites.simplify(text)
    replace_spelled_out(text)
    require_tokenwise(text)
    if not text.calls_of(ATTENTION):
        raise _refused(model, _NO_PLAIN_ATTENTION)
    tabulate_positions(text)
    return text


def _refused(model: Any, reason: str, cure: str = "") -> Refused:
    refusal = Refusal(type(model).__name__, reason, cure=cure)
    return Refused([refusal], "" if cure else WITHOUT_CACHE)


def _capture(model: Any, context: int, attention: str) -> TextGraph:
    _require_no_recurrence(model)
    _fix_rotary_frequencies(model, context)
    mask_functions = _mask_functions(model) if attention == _NAME else []
    lengths = ({1: torch.export.Dim("length", min=1, max=context)},)
    with _recording(_Recording()):
        text = TextGraph(capture(_as_text_pass(model), (_example(),), None, lengths), context)
    text.prune()
    for node in text.calls_of(MASK):
        number: Any = node.args[1]
        text.masks[number] = from_function(mask_functions[number], context)
    return text


def private_copy(model: Any, weights: Mapping[Any, Tensor], attention: str, experts: str) -> Any:
    """The model with `weights` for its parameters, and all else copied: the user's is untouched."""
    model = copy.deepcopy(model, {id(old): new for old, new in weights.items()}).eval().cpu()
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), transformers.PreTrainedConfig):
            config._attn_implementation, config._experts_implementation = attention, experts
    return model


def _blank(weight: Tensor) -> nn.Parameter:
    dtype = torch.float32 if weight.is_floating_point() else weight.dtype
    blank = torch.zeros((), dtype=dtype).expand(weight.shape).detach()
    return nn.Parameter(blank, requires_grad=False)


def _as_text_pass(model: Any) -> nn.Module:
    """From ids to logits. A wrapper would do as well, but would lengthen every module's path."""
    whole_forward = model.forward

    def forward(input_ids: Tensor) -> Tensor:
        _RECORDING.get().mask_functions.clear()
        return whole_forward(input_ids=input_ids, use_cache=False, return_dict=True).logits

    model.forward = forward
    return model


def _example() -> Tensor:
    return torch.ones(1, 3, dtype=torch.long)


@dataclass
class _Recording:
    is_probe: bool = False
    mask_functions: list[Callable[..., Tensor]] = field(default_factory=list)


class _ReachedAttention(Exception):
    pass


class _OwnAttention(Exception):
    """The model never calls the attention function that it is given."""


_RECORDING: ContextVar[_Recording] = ContextVar("recording")


@contextmanager
def _recording(recording: _Recording) -> Iterator[_Recording]:
    token = _RECORDING.set(recording)
    try:
        yield recording
    finally:
        _RECORDING.reset(token)


def _attention(*args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    if _RECORDING.get().is_probe:
        raise _ReachedAttention
    return opaque_attention(*args, **kwargs)


def _mask(
    *, q_length: int, kv_length: int, mask_function: Callable[..., Tensor], **_: Any
) -> Tensor:
    recording = _RECORDING.get()
    recording.mask_functions.append(mask_function)
    blank = torch.zeros(1, 1, q_length, kv_length)
    return blank if recording.is_probe else MASK(blank, len(recording.mask_functions) - 1)


def _mask_functions(model: Any) -> list[Callable[..., Tensor]]:
    """Runs the model up to its first attention, by when it has made all its masks."""
    with _recording(_Recording(is_probe=True)) as probe, torch.no_grad():
        try:
            model(input_ids=_example(), use_cache=False)
        except _ReachedAttention:
            return probe.mask_functions
        except Exception:  # Models that attend by themselves are not ready for this implementation.
            pass
    raise _OwnAttention


def _require_no_recurrence(model: Any) -> None:
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    if others := sorted(kinds - _PLAIN_LAYERS):
        raise Unsupported(
            f"its {' and '.join(others)} layers keep recurrent or other state. A cache holds only"
            " keys, values and the inputs of short convolutions"
        )


def _fix_rotary_frequencies(model: Any, context: int) -> None:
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
            raise Unsupported(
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
