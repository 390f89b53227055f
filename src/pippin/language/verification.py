"""Runs a language model's package beside PyTorch in float32, on text that capture never saw."""

import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Any

import torch
from torch import Tensor, nn

from pippin.capture.quantized import plain
from pippin.errors import Mismatch, PippinError
from pippin.generation import Generator
from pippin.language.routing import SameRouting
from pippin.layouts.layout import BLOCK as PREFILL_BLOCK
from pippin.package.constant import CHUNK_ELEMENTS, Constant
from pippin.package.program import Operand, Operation, Origin
from pippin.quiet import quietly
from pippin.recipes.causal import private_copy
from pippin.recipes.source import Source
from pippin.runtime import NonFinite, Observer
from pippin.runtime.debugging import stop_at_non_finite
from pippin.sources.mapping import InFloat32
from pippin.verification.divergence import first_divergence

# Of a token's logits about their mean. Rounding to fp16 gives up to about 0.01.
_TOLERANCE = 0.05
# Large logits can be within that, and still give other probabilities.
_MOST_KL = 5e-3
# Compression is meant to lose something. Past this, the logits are those of another model.
_COMPRESSED_TOLERANCE = 1.0
_ROWS = PREFILL_BLOCK + 8
_DECODE_STEPS = 3
# Half of fp16's range, to leave room for other texts.
_LARGEST_SAFE = 2**15
_FLOAT32_ADVICE = 'precision="auto" avoids that, except in the cache and in the ane layout.'
_TEXT = (
    "The orchard lies on a slope above the river, where the frost drains away on spring nights."
    " Its oldest tree was planted in 1874, and still bears about 200 apples a year. How does a"
    " grower know when to pick them? She lifts one gently: if the stalk parts from the branch,"
    " the fruit is ready, and the rest will follow within a week. "
)


@dataclass(frozen=True)
class Agreement:
    tokens: int
    """How many tokens' logits were compared."""
    mean_kl: float
    same_choice: float
    """The share of tokens for which both find the same next token likeliest."""
    worst_error: float
    """The greatest relative error in a token's logits."""

    def __str__(self) -> str:
        return (
            f"mean KL {self.mean_kl:.1e} and the same top token for {self.same_choice:.0%} of"
            f" {self.tokens} tokens, against PyTorch in float32"
        )


def verify(source: Source, package: Generator) -> Agreement:
    """Raises `Mismatch` unless prefill and decode both match. Needs the portable runtime."""
    is_compressed = _is_compressed(package)
    tolerance, most_kl = (_COMPRESSED_TOLERANCE, inf) if is_compressed else (_TOLERANCE, _MOST_KL)
    vocabulary = source.model.get_input_embeddings().weight.shape[0]
    tokens = _tokens(source, package, min(vocabulary, package.vocabulary))
    weights = {
        weight: nn.Parameter(plain(weight.detach()).cpu(), False)
        for weight in source.model.parameters()
    }
    reference = private_copy(source.model, weights, "eager", "eager")
    expected = _reference_logits(reference, tokens)
    if expected.isnan().any():
        raise PippinError("PyTorch itself gives NaN for this model's logits. Check its weights.")
    actual = _package_logits(package, tokens)
    if actual.shape != expected.shape:
        raise Mismatch(
            f"The package has a vocabulary of {package.vocabulary} tokens, and the model one of"
            f" {expected.shape[-1]}. It was made from another model."
        )
    errors = _relative_errors(actual, expected)
    if not errors.isfinite().all() and (overflow := _first_overflow(package, tokens)):
        raise Mismatch(overflow)
    kl = _mean_kl(actual, expected)
    if not errors.max() <= tolerance or kl > most_kl:
        routing = SameRouting()
        _package_logits(package, tokens, routing.observe, routing.end_run)
        with routing:
            expected = _reference_logits(reference, tokens)
        errors, kl = _relative_errors(actual, expected), _mean_kl(actual, expected)
        if (wrong := ~(errors <= tolerance)).any():
            position = len(tokens) - len(errors) + int(wrong.nonzero()[0])
            raise Mismatch(
                f"The package's logits differ from PyTorch's by up to {errors.max():.0%}, for"
                f" {int(wrong.sum())} of {len(errors)} tokens from position {position}."
                f" {_where_they_part(reference, package, tokens)}"
            )
    if kl > most_kl:
        cause = (
            f"Its logits reach {expected.abs().max():.0f}, where float16 is too coarse."
            if _are_coarse_in_half(expected)
            else _where_they_part(reference, package, tokens)
        )
        raise Mismatch(
            f"The package's probabilities differ from PyTorch's, by a mean KL of {kl:.2g} where the"
            f" limit is {most_kl}. {cause} {_FLOAT32_ADVICE}"
        )
    return Agreement(
        tokens=len(errors),
        mean_kl=kl,
        same_choice=float((expected.argmax(-1) == actual.argmax(-1)).float().mean()),
        worst_error=float(errors.max()),
    )


def overflowing_calls(source: Source, exact: Generator) -> set[Origin]:
    """The calls whose values are too large for fp16, found by running a float32 package."""
    large: set[Operand] = set()
    calls: set[Origin] = set()
    head: set[Origin] = set()

    def observe(operation: Operation, values: tuple[Any, ...]) -> None:
        # A norm's sum of squares is in fp32 already, and a state cannot be.
        if operation.type not in ("reduce_sum_square", "read_state", "slice_update"):
            for output, value in zip(operation.outputs, values, strict=False):
                if value.is_floating_point() and value.abs().max() > _LARGEST_SAFE:
                    large.add(output)
        if not large.isdisjoint((*operation.outputs, *operation.operands())):
            calls.add(operation.origin)
        if any(value.shape[-1:] == (exact.vocabulary,) for value in values):
            head.add(operation.origin)

    logits = _package_logits(exact, _tokens(source, exact, exact.vocabulary), observe)
    return calls | head if _are_coarse_in_half(logits) else calls


def _are_coarse_in_half(logits: Tensor) -> bool:
    """Some models add the same large number, such as 1,000, to all of them."""
    return _mean_kl(logits.half().float(), logits) > _MOST_KL / 5


def _mean_kl(actual: Tensor, expected: Tensor) -> float:
    wanted, got = expected.log_softmax(-1), actual.log_softmax(-1)
    return max(0, float((wanted.exp() * (wanted - got)).nansum(-1).mean()))


def _is_compressed(package: Generator) -> bool:
    return any(part.package.is_compressed for part in package.driver.parts)


def _tokens(source: Source, package: Generator, vocabulary: int) -> list[int]:
    """Enough to fill a prefill block, and to pass any window that the context exceeds."""
    config = source.model.config.get_text_config()
    windows = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    passed = [window + 16 for window in windows if window and window < package.context]
    length = min(max([_ROWS, *passed]), package.context)
    if package.text.has_tokenizer:
        encoded = package.text.encode(_TEXT * (1 + length // 50))
        if len(encoded) >= length and max(encoded) < vocabulary:
            return encoded[:length]
    random = torch.Generator().manual_seed(0)
    return torch.randint(vocabulary, (length,), generator=random).tolist()


def _reference_logits(model: Any, tokens: list[int]) -> Tensor:
    can_skip = "logits_to_keep" in inspect.signature(model.forward).parameters
    options = {"logits_to_keep": _ROWS} if can_skip else {}
    with torch.no_grad(), quietly(), InFloat32():
        output = model(
            input_ids=torch.tensor([tokens]), use_cache=False, return_dict=True, **options
        )
    return output.logits[0, -_ROWS:]


def _package_logits(
    package: Generator,
    tokens: list[int],
    observer: Observer | None = None,
    after_run: Callable[[int], None] = lambda _: None,
) -> Tensor:
    """Fed as a short prompt, a long one after it, and then single tokens."""
    single = range(len(tokens) - _DECODE_STEPS, len(tokens) + 1)

    def observe(operation: Operation, values: tuple[Any, ...]) -> None:
        for operand in operation.operands():
            if isinstance(operand, Constant) and operand.size > CHUNK_ELEMENTS:
                operand.release()
        if observer:
            observer(operation, values)

    session, last = package.session(observe), torch.empty(0)
    for start, stop in itertools.pairwise(sorted({0, min(5, len(tokens) // 2), *single})):
        for logits in session.feed_in_runs(tokens[start:stop]):
            last = torch.cat([last, torch.from_numpy(logits[-_ROWS:]).float()])[-_ROWS:]
            after_run(len(logits))
    return last


def _first_overflow(package: Generator, tokens: list[int]) -> str | None:
    try:
        _package_logits(package, tokens, stop_at_non_finite)
    except NonFinite as found:
        module = found.operation.origin.module or "the model"
        return (
            f"The package first parts from PyTorch in {module},"
            f" where `{found.operation.type}` gives inf or NaN: float16 holds nothing above 65504."
            f" {_FLOAT32_ADVICE}"
        )
    return None


def _where_they_part(reference: Any, package: Generator, tokens: list[int]) -> str:
    # Only as many as every layout takes in one call, so that tensors have PyTorch's shapes.
    block = tokens[:PREFILL_BLOCK]
    module = first_divergence(
        reference,
        lambda: _reference_logits(reference, block),
        lambda observer: package.session(observer).feed(block),
        _TOLERANCE / 2,
    )
    if module is None:
        return f"No module is far off on the first {len(block)} tokens, fed at once."
    return f"They first part in {module or type(reference).__name__}."


def _relative_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Beyond what storing the logits in fp16 costs. A shift of all logits changes nothing."""
    rounding = (expected.half().float() - expected).nan_to_num(0, 0, 0).norm(dim=-1)
    actual, expected = (x - x.mean(-1, keepdim=True) for x in (actual, expected))
    error = ((actual - expected).norm(dim=-1) - rounding).clamp(min=0)
    return error / expected.norm(dim=-1).clamp(min=1e-6)
