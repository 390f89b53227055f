"""Converts PyTorch modules and exported programs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from pippin.capture.entries import Entry, capture_entries
from pippin.capture.program import Update
from pippin.capture.quantized import Quantization, quantization_of
from pippin.capture.state.unchanged import unchanged
from pippin.compression import calls as compression
from pippin.conversion import sizes as named_sizes
from pippin.conversion.classifier import add_classifier, is_bounded_as_probabilities
from pippin.conversion.detector import INPUT, add_detector, detector_image
from pippin.conversion.draft import Draft, one_package, recommend_units
from pippin.conversion.edits import declare_types
from pippin.conversion.images import add_images, mark_images, require_visible
from pippin.conversion.interface import edit_interfaces
from pippin.conversion.options import LANGUAGE_OPTIONS, Options
from pippin.conversion.previews import add_preview, segments
from pippin.errors import PippinError, Refusal, Refused
from pippin.graph.editor import Editor
from pippin.graph.passes.wide_layers import split_wide_layers
from pippin.lowering import Lowered, lower
from pippin.lowering.bounds import Interval
from pippin.lowering.passes.neural_engine import for_neural_engine
from pippin.package.program import Model
from pippin.package.signature import Signature, Signatures, leaves
from pippin.runtime import LoadedModel, from_model
from pippin.runtime.model import entry_of
from pippin.runtime.samples import listed
from pippin.verification.agreement import FULL_TOLERANCE, HALF_TOLERANCE
from pippin.verification.calls import CallMaker, Sizes, example_call, sample_calls
from pippin.verification.labels import is_distribution
from pippin.verification.reference import CallVerifier
from pippin.verification.runs import all_runs

FALLBACK_ADVICE = "Or pass fallback=True (--fallback) to run these calls on the CPU."

Loader = Callable[..., LoadedModel]


class Captured:
    """The entry points of a package, each captured, with the sizes that are listed for it."""

    def __init__(self, entries: Mapping[str, Entry], options: Options) -> None:
        _require_own_options(options)
        rows = None if options.sizes is None else named_sizes.combinations(options.sizes)
        self.entries, self.options = entries, options
        self.captures = capture_entries(entries)
        self.options = self._with_interface(options)
        self.rows: dict[str, list[named_sizes.Combination]] = {}
        if rows:
            named_sizes.require_known(rows, list(self.captures.values()))
            for name, capture in self.captures.items():
                self.rows[name] = named_sizes.own_combinations(rows, capture)
        self._is_for_neural_engine = options.layout == "ane"
        if self._is_for_neural_engine and not rows:
            named_sizes.require_fixed(self.captures.values())
        self._makers = {}
        for name, capture in self.captures.items():
            entry = entries[name]
            example = example_call(name, entry.runnable(), capture.signature, entry.example())
            self._makers[name] = CallMaker(example, capture)
            self._require_visible(self._makers[name])

    def _with_interface(self, options: Options) -> Options:
        """Names the features and marks the images. The options then have the final names."""
        captures, images = list(self.captures.values()), options.images or {}
        inputs = options.inputs
        if options.detector:
            (name,), (entry,) = captures[0].inputs, self.entries.values()
            inputs, images = inputs or {name: INPUT}, {name: detector_image(entry, options)}
        names = edit_interfaces(captures, inputs, options.outputs)
        final = {name for each in captures for name in (*each.inputs, *each.outputs)}
        images = {name if name in final else names.get(name, name): x for name, x in images.items()}
        return replace(options, images=mark_images(captures, images) or None)

    def _require_visible(self, maker: CallMaker) -> None:
        """A class map or depth that is clipped would be all white, in PyTorch's answer too."""
        signature = maker.example.signature.model_copy(deep=True)
        for leaf in leaves(signature.result):
            image, is_integer = (self.options.images or {}).get(leaf.feature), "int" in leaf.dtype
            if (
                image
                and leaf.pixels
                and image.color == "GRAYSCALE"
                and (is_integer or not image.scale)
            ):
                leaf.pixels.is_clipped = False
                with unchanged(maker.example.module):
                    pixels = replace(maker.example, signature=signature).answer()[leaf.feature]
                require_visible(leaf.feature, image, pixels, is_integer)

    def lower(self) -> dict[str, Lowered]:
        functions: dict[str, Lowered] = {}
        refusals: list[Refusal] = []
        target, precise = self.options.target, self.options.precision == "float32"
        for name, capture in self.captures.items():
            try:
                if rows := self.rows.get(name):
                    may_enumerate = len(self.captures) == 1 and not self._is_for_neural_engine
                    own = named_sizes.lower_combinations(
                        name, capture, rows, target, may_enumerate, precise
                    )
                else:
                    own = {name: lower(capture, target, precise=precise)}
            except Refused as refused:
                refusals += refused.refusals
            else:
                bounds = self._input_bounds(name)
                functions |= {key: each._replace(bounds=bounds) for key, each in own.items()}
        if refusals:
            are_calls = all(refusal.call for refusal in refusals)
            raise Refused(refusals, FALLBACK_ADVICE if are_calls else "")
        return functions

    def draft(self, functions: dict[str, Lowered], ops: Mapping[str, Any] | None = None) -> Draft:
        """`ops` are the custom ops that a partitioned package leaves to its caller."""
        if self._is_for_neural_engine:
            functions = {name: for_neural_engine(each) for name, each in functions.items()}
        part = one_package(functions, self.options)
        self.signatures().store(part.shell)
        gives_probabilities = functools.cache(self._gives_probabilities)

        def decorate(model: Model) -> None:
            labels, preview = self.options.labels, self.options.preview
            for name, function in model.functions.items():
                add_images(function, self.options.images or {})
                if self.options.feature_types:
                    declare_types(function, self.options.feature_types)
                if labels is not None and not preview and segments(function):
                    preview = "segmentation"
                if labels is not None and not preview:
                    is_final = is_bounded_as_probabilities(function) or gives_probabilities(name)
                    add_classifier(function, labels, needs_softmax=not is_final)
            recommend_units(model, "cpu_and_ne" if self._is_for_neural_engine else None)
            if preview:
                add_preview(model, preview, labels)
            if detector := self.options.detector:
                add_detector(model, detector)

        return Draft(
            [part],
            functools.partial(
                self.verifier, lambda models, **how: from_model(models[0], ops=ops, **how)
            ),
            decorate=decorate,
            needs_verifying=self.needs_verifying,
            examples=self._first_calls,
            quantized=self.quantized,
        )

    @functools.cached_property
    def quantized(self) -> Quantization | None:
        sources = (getattr(each.model, "__self__", each.model) for each in self.entries.values())
        return quantization_of(*sources, captures=self.captures.values())

    @property
    def needs_verifying(self) -> bool:
        return any(capture.needs_verifying for capture in self.captures.values())

    def signatures(self) -> Signatures:
        signatures: dict[str, Signature] = {}
        for name, capture in self.captures.items():
            entry = entry_of(name)
            if signatures.setdefault(entry, capture.signature) != capture.signature:
                raise PippinError(
                    f"The results of {entry} differ in number or type from one listed size to"
                    " another. Return the same ones at every size, such as one stacked tensor."
                )
        return Signatures(functions=signatures)

    def verifier(self, load: Loader, models: Sequence[Model]) -> CallVerifier:
        sizes = {maker: self._sizes(name) for name, maker in self._makers.items()}
        examples = [maker.example for maker in sizes if maker.usual_sizes in sizes[maker]]
        package = load(models)
        samples = sample_calls(self.options.samples, package, [maker.example for maker in sizes])
        has_state = any(capture.states for capture in self.captures.values())
        runs = all_runs(sizes, examples, samples, has_state)
        skipped = [note for maker in sizes for note in maker.skipped]
        is_loose = self.options.precision != "float32" or self._rounds_to_half()
        tolerance = self.options.tolerance or (HALF_TOLERANCE if is_loose else FULL_TOLERANCE)
        is_strict = self.options.tolerance is not None or not is_loose
        verifier = CallVerifier(runs, load, tolerance, skipped, is_strict=is_strict)
        verifier.require_answers(package.package)
        return verifier

    def _sizes(self, name: str) -> Sequence[Sizes]:
        listed = [
            named_sizes.by_symbol(row, self.captures[name]) for row in self.rows.get(name, ())
        ]
        return listed or self._makers[name].corners()

    def _first_calls(self) -> list[Any]:
        given = () if self.options.samples is None else listed(self.options.samples)
        calls: list[Any] = [compression.Sample(item) for item in given]
        for name, maker in self._makers.items():
            is_listed = name not in self.rows or maker.usual_sizes in self._sizes(name)
            first = maker.example if is_listed else next(maker.similar_at(self._sizes(name)))
            calls.append(compression.Call(name, first.inputs()))
        return calls

    def _rounds_to_half(self) -> bool:
        """Whether the source or its cache has 16-bit values, so that fp32 matches only loosely."""
        return any(
            any(state.update is Update.IN_PARTS for state in capture.states)
            or any(
                getattr(node.meta.get("val"), "dtype", None) in (torch.float16, torch.bfloat16)
                for node in capture.graph.nodes
            )
            for capture in self.captures.values()
        )

    def _gives_probabilities(self, function: str) -> bool:
        """Whether the first output sums to one, for the example and for another input."""
        maker = self._makers.get(function) or self._makers[entry_of(function)]
        with unchanged(maker.example.module):
            calls = (maker.example, *maker.similar_at([maker.usual_sizes]))
            first = next(
                iter((self.captures.get(function) or self.captures[entry_of(function)]).outputs)
            )
            return all(is_distribution(call.answer()[first]) for call in calls)

    def _input_bounds(self, name: str) -> dict[str, Interval]:
        """For images, masks and narrow integers."""
        bounds = {}
        for feature, each in self._makers[name].inputs.items():
            values = each.value
            if each.pixels:
                scale, bias = torch.tensor([each.pixels.scale, each.pixels.bias])
                ends = torch.cat([bias, bias + 255 * scale])
                bounds[feature] = Interval(
                    ends.min().item(), ends.max().item(), not values.is_floating_point()
                )
            elif values.is_floating_point() or values.is_complex() or values.dtype is torch.bool:
                continue
            elif "mask" in feature and ((values == 0) | (values == 1)).all():
                bounds[feature] = Interval(0, 1, is_whole=True)
            elif values.itemsize < 4:
                limits = torch.iinfo(values.dtype)
                bounds[feature] = Interval(limits.min, limits.max, is_whole=True)
        return bounds


def _require_own_options(options: Options) -> None:
    own = ("layout", "parts") if options.layout == "ane" else ()
    if own and options.for_executorch:
        options.forbid(own, "a .pte file of a module has no layout")
    if own and options.precision == "float32":
        raise PippinError("The Neural Engine has no float32. Leave out precision, or layout.")
    options.forbid(
        [name for name in LANGUAGE_OPTIONS if name not in own],
        "only a causal language model, given with no example, takes that",
    )


def capture_modules(entries: Mapping[str, Entry], options: Options) -> Captured:
    captured = Captured(entries, options)
    for name, capture in captured.captures.items():
        # Only fixed shapes in fp16 reach the Neural Engine.
        is_fixed = name in captured.rows or not capture.example_sizes()
        if is_fixed and options.precision != "float32":
            split_wide_layers(Editor(capture))
    return captured
