"""Verifies a language model's package: its logits for texts, beside PyTorch's in float32."""

import inspect
import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pippin.errors import Mismatch, PippinError
from pippin.generation import Generator, from_models
from pippin.generation.loading import adapted
from pippin.generation.media import ahead_of
from pippin.package.constant import CHUNK_ELEMENTS, Constant
from pippin.package.program import Operation
from pippin.quiet import quietly
from pippin.runtime import Observer
from pippin.runtime.samples import listed
from pippin.sources.mapping import InFloat32
from pippin.verification.agreement import (
    PEAK_ALLOWANCE,
    Agreement,
    Difference,
    Kind,
    LanguageAgreement,
)
from pippin.verification.divergence import first_divergence, module_errors
from pippin.verification.metrics import COLLAPSED_KL, kl_divergences, logit_errors
from pippin.verification.prose import prose_tokens
from pippin.verification.quick_layers import quick_layers
from pippin.verification.routing import SameRouting
from pippin.verification.ties import RoundedLayers, sensitive_tokens
from pippin.verification.verifier import Trial, Verifier

MOST_KL = 5e-3
# A token's relative error may be this, at that KL. Rounding to fp16 gives up to about 0.01.
_MOST_ERROR = 0.05
# Every layout takes this many tokens in one call.
_BLOCK = 64
_ROWS = _BLOCK + 8
_DECODE_STEPS = 3
# A long text has as many tokens as this many multiplications allow, within these limits.
_LONG_TEXT_WORK, _SHORTEST_LONG, _LONGEST_LONG = 1 << 35, 256, 2048
# If it takes more than this share of the limit, the whole context is tried.
_WORRYING = 0.1
# PyTorch takes a longer text in chunks, since its attention scores are quadratic in the length.
_LONGEST_PASS, _CHUNK = 1024, 256


def read_text(given: Any) -> Any:
    """The contents of a `Path`. Text and token ids are returned as they are."""
    if not isinstance(given, Path):
        return given
    try:
        return given.expanduser().read_text("utf-8-sig")
    except OSError as error:
        raise PippinError(f"Cannot read {given}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise PippinError(f"Cannot read {given} as text. Save it as UTF-8.") from None


def sample_texts(samples: Any, package: Generator) -> list[list[int]]:
    """The tokens of texts, files or lists of ids, cut into pieces that fit the context."""
    pieces = []
    for text in map(read_text, () if samples is None else listed(samples)):
        ids = package.session().checked(
            package.text.encode(text) if isinstance(text, str) else text
        )
        pieces += [ids[at : at + package.context] for at in range(0, len(ids), package.context)]
    return pieces


@dataclass(eq=False)
class Text(Trial):
    tokens: list[int]
    expected: Tensor | None = None
    """PyTorch's logits for the last tokens, once they are needed."""
    moved: Tensor | None = None
    reach: int = 0
    """The fewest positions that attention covers, where there is a ladder of contexts."""
    source: dict[str, Tensor] | None = None
    """The inputs of an encoder-decoder's encoder."""
    adapter: str | None = None
    prompt: str = ""
    images: Sequence[Tensor] = ()
    """Of shape (height, width, 3), or else samples. With the prompt, they give the first tokens."""


class TextVerifier(Verifier[Text]):
    """Prefill and decode must both match. The tolerance is on the mean KL divergence."""

    collapse, noticeable = COLLAPSED_KL, (0.01 / _MOST_ERROR) ** 2

    def __init__(
        self, model: Any, package: Generator, tolerance: float, samples: Sequence[list[int]] = ()
    ) -> None:
        """`model` is the source with eager attention. `package` gives the tokenizer and context."""
        super().__init__(from_models, tolerance)
        self._model, self._context, self._text = model, package.context, package.text
        self._vocabulary = package.vocabulary
        if not package.start_tokens:
            self._vocabulary = min(len(model.get_input_embeddings().weight), package.vocabulary)
        self._weights = sum(weight.numel() for weight in model.parameters())
        self._usual_length = min(
            max(_LONG_TEXT_WORK // self._weights, _SHORTEST_LONG), _LONGEST_LONG
        )
        self.trials = self._first_trials(package, samples)
        self._longest = self.trials[-1].tokens

    def add_adapters(self, models: Mapping[str, Any]) -> None:
        """Has each trial run with each adapter too. `models` are the source with each."""
        self._adapted = models
        self.trials = [
            replace(
                trial,
                title=f"{trial.title} with the adapter {name}",
                adapter=name,
                inputs_key=object(),
            )
            if name
            else trial
            for trial in self.trials
            for name in (None, *models)
        ]

    def _source_of(self, trial: Text) -> Any:
        return self._adapted[trial.adapter] if trial.adapter else self._model

    def _first_trials(self, package: Generator, samples: Sequence[list[int]]) -> list[Text]:
        config = self._model.config.get_text_config()
        sizes = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
        passed = [window + _ROWS for window in sizes if window and window < self._context]
        first = self._of_length(_ROWS)
        # A short text would reach only the first rung of a ladder.
        rungs = (replace(first, reach=n, inputs_key=object()) for n in package.driver.ladder[1:])
        trials = [first, *rungs, *(self._trial("the samples", tokens) for tokens in samples)]
        if self._context > _ROWS:
            trials.append(long := self._of_length(max([self._usual_length, *passed])))
            # They are there to find overflow, so they go before the tokens that are compared.
            odd = [*sorted(package.stop_tokens), *self._random(32), *self._random(1) * 8]
            if self._prose and len(long.tokens) > len(odd) + _ROWS:
                known = [token for token in odd if token < self._vocabulary]
                long.tokens = [*known, *long.tokens[: -len(known)]]
                long.title += " that starts with random ones"
        return trials

    def _agreement(self) -> Agreement:
        return LanguageAgreement(self.tolerance)

    def _run(
        self,
        trial: Text,
        package: Generator,
        observer: Observer | None,
        after_run: Callable[[int], None] = lambda _: None,
    ) -> Tensor:
        """Fed as a short prompt, a long one after it, and then single tokens.

        Up to the first row that is compared, it is fed as generation feeds a prompt.
        """
        tokens = trial.tokens
        if trial.images:
            prompts = package.media
            assert prompts
            marked = prompts.encode(trial.prompt, [prompts.open(x.numpy()) for x in trial.images])
            tokens = marked + tokens[len(marked) :]
        prompt = len(tokens) - _ROWS + 1 if len(tokens) > _ROWS else 0
        single = range(max(len(tokens) - _DECODE_STEPS, 0), len(tokens) + 1)
        cuts = {0, min(5, len(tokens) // 2), *single, prompt}
        cuts = {cut for cut in cuts if not cut or not ahead_of(tokens[cut - 1])}

        def observe(operation: Operation, values: tuple[Any, ...]) -> None:
            for operand in operation.operands():
                if isinstance(operand, Constant) and operand.size > CHUNK_ELEMENTS:
                    operand.release()
            if observer:
                observer(operation, values)

        session = adapted(package, trial.adapter).session(
            observe, source=trial.source, reach=trial.reach
        )
        last, fed = torch.empty(0), 0
        for start, stop in itertools.pairwise(sorted(cuts)):
            for logits in session.feed_in_runs(tokens[start:stop], last_only=stop <= prompt):
                last = torch.cat([last, torch.from_numpy(logits[-_ROWS:]).float()])[-_ROWS:]
                after_run(len(session.tokens) - fed)
                fed = len(session.tokens)
        return last

    def _measure(self, trial: Text, package: Any, answers: Tensor, agreement: Any) -> None:
        if trial.expected is None:
            twins = (
                each.expected
                for each in self.trials
                if each.tokens is trial.tokens and each.adapter == trial.adapter
            )
            known = [logits for logits in twins if logits is not None]
            with quick_layers():
                trial.expected = known[0] if known else self._logits(trial)
        expected = trial.expected
        if expected.isnan().any():
            raise PippinError(
                "PyTorch itself gives NaN for this model's logits. Check its weights."
            )
        if answers.shape != expected.shape:
            raise Mismatch(
                f"The package has a vocabulary of {package.vocabulary} tokens, and the model one of"
                f" {expected.shape[-1]}. It was made from another model."
            )
        found = self._difference(trial, answers, expected)
        if self.tolerance < found.drift < math.inf:
            routing = SameRouting()
            self._run(trial, package, routing.observe, routing.end_run)
            if routing.has_choices:
                expected = self._logits(trial, routing)
                found = self._difference(trial, answers, expected)
        # That layout has no float32 to cure a few sensitive tokens with. Their KL still counts.
        if package.layout == "ane" and found.error <= self.tolerance < found.drift < math.inf:
            errors = logit_errors(answers, expected)
            limit = _MOST_ERROR * math.sqrt(self.tolerance / MOST_KL)
            excused = sensitive_tokens(errors, self._moved_by_rounding(trial), limit)
            rest = self._difference(trial, answers.where(~excused[:, None], expected), expected)
            found = replace(rest, error=found.error, sensitive=int(excused.sum()))
        agreement.differences.append(replace(found, call=trial.title, kind=trial.kind))
        agreement.calls += 1
        if not trial.is_emulated and not trial.reach:
            _add_figures(agreement, answers, expected, found.error)
        is_last = trial.tokens is self._longest and len(trial.tokens) < self._context
        if (
            is_last
            and not trial.is_emulated
            and self.tolerance * _WORRYING < found.error <= self.tolerance <= MOST_KL
        ):
            self.trials.append(
                replace(self._of_length(self._context), source=trial.source, adapter=trial.adapter)
            )
            self._longest = []

    def _explain(self, trial: Text, package: Generator, worst: Difference) -> str:
        if (logits := trial.expected) is not None and (
            kl_divergences(logits.half(), logits).mean() > self.tolerance / 5
        ):
            # Some models add the same large number, such as 1,000, to all of them.
            return f"Its logits reach {logits.abs().max():.0f}, where float16 is too coarse."
        if (moved := self._moved_by_rounding(trial).max()) > _MOST_ERROR * math.sqrt(
            worst.peak_error / PEAK_ALLOWANCE / MOST_KL
        ):
            return (
                f"PyTorch's own logits move by up to {moved:.0%} with float16's noise on each"
                " layer: the model is that sensitive."
            )
        module = first_divergence(self._module_errors(trial, package, 0), _MOST_ERROR / 2)
        if module is None:
            return "No module is far off on the first tokens, fed at once."
        return f"They first part in {module or type(self._model).__name__}."

    def _module_errors(self, trial: Text, package: Generator, step: int) -> dict[str, float]:
        package = adapted(package, trial.adapter)
        # Only as many as go in one call, so that tensors have PyTorch's shapes.
        block = replace(
            trial, tokens=trial.tokens[: min(package.driver.contracts[0].block, _BLOCK)]
        )
        with quick_layers():
            return module_errors(
                self._source_of(trial),
                lambda: self._logits(block),
                lambda observer: package.session(observer, source=trial.source).feed(block.tokens),
            )

    def _moved_by_rounding(self, trial: Text) -> Tensor:
        """For each token, how far PyTorch's own logits move with float16's noise on each layer."""
        if trial.moved is None and trial.expected is not None:
            for mode in RoundedLayers.series(self.tolerance):
                with mode:
                    logits = self._logits(trial)
                errors = logit_errors(logits, trial.expected)
                trial.moved = errors if trial.moved is None else errors.maximum(trial.moved)
        return torch.zeros(1) if trial.moved is None else trial.moved

    def _difference(self, trial: Text, actual: Tensor, expected: Tensor) -> Difference:
        # Chameleon forbids some tokens with the least float, which is no number to compare.
        if expected.min() < -1e30:
            is_kept = ~((expected < -1e30) & (actual < -1e4)).all(0)
            actual, expected = actual[:, is_kept], expected[:, is_kept]
        errors, kl = logit_errors(actual, expected), float(kl_divergences(actual, expected).mean())
        if not (errors.isfinite().all() and math.isfinite(kl)):
            return Difference("its logits", math.inf, math.inf, "hold inf or NaN")
        # KL grows with the square of the error.
        as_kl = MOST_KL * (errors / _MOST_ERROR) ** 2
        detail = f"differ by a mean KL of {kl:.2g}"
        if (wrong := as_kl > self.tolerance).any():
            position = len(trial.tokens) - len(errors) + int(wrong.nonzero()[0])
            detail += (
                f", and by up to {errors.max():.0%} for {int(wrong.sum())} of {len(errors)} tokens"
                f" from position {position}"
            )
        # Our model of the Neural Engine is too rough to convict a package by a few tokens.
        peak = as_kl.quantile(0.875) if trial.is_emulated else as_kl.max()
        return Difference("its logits", max(kl, 0), PEAK_ALLOWANCE * float(peak), detail)

    def _logits(self, trial: Text, routing: SameRouting | None = None) -> Tensor:
        is_chunked = len(trial.tokens) > _LONGEST_PASS and self._can_chunk
        return self._forward(trial, _CHUNK if is_chunked else len(trial.tokens), routing)

    def _model_inputs(self, trial: Text, ids: Tensor) -> dict[str, Any]:
        return {"input_ids": ids}

    def _forward(self, trial: Text, chunk: int, routing: SameRouting | None = None) -> Tensor:
        last = torch.empty(0)
        for logits in self._in_chunks(trial, chunk, _ROWS, routing):
            last = torch.cat([last, logits])[-_ROWS:]
        return last

    def _in_chunks(
        self, trial: Text, chunk: int, rows: int, routing: SameRouting | None = None
    ) -> Iterator[Tensor]:
        """PyTorch's logits for the last `rows` tokens of each chunk."""
        tokens, model = trial.tokens, self._source_of(trial)
        can_skip = "logits_to_keep" in inspect.signature(model.forward).parameters
        options: dict[str, Any] = {"logits_to_keep": rows} if can_skip else {}
        uses_cache = chunk < len(tokens)
        for start in range(0, len(tokens), chunk):
            ids = torch.tensor([tokens[start : start + chunk]])
            routed = routing.over(start, start + ids.numel()) if routing else nullcontext()
            with routed, torch.no_grad(), quietly(), InFloat32():
                inputs = self._model_inputs(trial, ids)
                output = model(**inputs, use_cache=uses_cache, return_dict=True, **options)
            if uses_cache:
                options["past_key_values"] = output.past_key_values
            yield output.logits[0, -rows:]

    def add_perplexity(self, package: Generator, agreement: LanguageAgreement) -> None:
        """Of both models, over every token of the samples but the first of each."""
        ours = theirs = 0.0
        for trial in self.trials:
            tokens = trial.tokens
            is_text = trial.source is None and not trial.images
            if trial.title == "the samples" and is_text and len(tokens) > 1:
                chunk = _CHUNK if len(tokens) > _CHUNK and self._can_chunk else len(tokens)
                ours += _surprise(
                    map(torch.from_numpy, package.session().feed_in_runs(tokens)), tokens
                )
                theirs += _surprise(self._in_chunks(trial, chunk, chunk), tokens)
                agreement.sample_tokens += len(tokens) - 1
        if count := agreement.sample_tokens:
            means = torch.tensor([ours, theirs], dtype=torch.float64) / count
            agreement.perplexity, agreement.source_perplexity = means.exp().tolist()

    @cached_property
    def _can_chunk(self) -> bool:
        """Whether the model's own cache gives what one pass does. Some have a faulty one."""
        first = self.trials[0]
        with suppress(Exception):
            whole, chunked = (self._forward(first, len(first.tokens) // n) for n in (1, 3))
            return bool(logit_errors(chunked, whole).max() < 1e-4)
        return False

    @cached_property
    def _prose(self) -> list[int]:
        tokens = prose_tokens(self._text, self._context)
        return tokens if max(tokens, default=math.inf) < self._vocabulary else []

    def _random(self, count: int) -> list[int]:
        return random.Random(count).choices(range(self._vocabulary), k=count)

    def _of_length(self, length: int) -> Text:
        length = min(length, self._context)
        if len(self._prose) >= length:
            return self._trial(f"a text of {length} tokens", self._prose[:length])
        return self._trial(f"{length} random tokens", self._random(length))

    def _trial(self, title: str, tokens: list[int]) -> Text:
        # A weight takes about as long to use on this many tokens as one value takes to compute.
        return Text(title, Kind.GIVEN, self._weights * len(tokens) // 256 + 1, tokens)


def _surprise(runs: Iterable[Tensor], tokens: list[int]) -> float:
    """The nats of each token after the first, summed, from the logits of all in order."""
    following, total = torch.tensor(tokens[1:]), 0.0
    for logits in runs:
        wanted, following = following[: len(logits)], following[len(logits) :]
        nats = torch.nn.functional.cross_entropy(
            logits[: len(wanted)].float(), wanted, reduction="sum"
        )
        total += nats.item()
    return total


def _add_figures(agreement: LanguageAgreement, actual: Tensor, expected: Tensor, kl: float) -> None:
    same = float((expected.argmax(-1) == actual.argmax(-1)).float().mean())
    agreement.tokens += len(actual)
    share = len(actual) / agreement.tokens
    agreement.mean_kl += (kl - agreement.mean_kl) * share
    agreement.same_choice += (same - agreement.same_choice) * share
    agreement.worst_error = max(agreement.worst_error, float(logit_errors(actual, expected).max()))
