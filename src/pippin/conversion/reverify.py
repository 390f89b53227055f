"""Verifies a package that was saved earlier, whoever converted it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
from torch.export import ExportedProgram

from pippin.capture.entries import capture_entries
from pippin.capture.program import Capture
from pippin.conversion.classifier import class_names
from pippin.conversion.draft import read_with_origins
from pippin.conversion.options import Options
from pippin.conversion.reporting import reporting
from pippin.conversion.sources import local_paths, open_source
from pippin.errors import Mismatch, PippinError, require_choice
from pippin.generation import from_models
from pippin.isolation import isolated
from pippin.package import hub, layout
from pippin.package.adapters import adapter_names, with_adapter
from pippin.package.atomic import staged
from pippin.package.labels import TokenLabels
from pippin.package.language_model import LanguageModel
from pippin.package.layout import PathLike
from pippin.package.media import Media
from pippin.package.metadata import ComputeUnits
from pippin.package.pipelines import final_suppression
from pippin.package.program import Model
from pippin.package.signature import Leaf, Signature, Signatures, leaves
from pippin.package.speech import WhisperCpp
from pippin.package.suppression import Suppression
from pippin.progress import Steps
from pippin.quiet import quietly
from pippin.recipes.detectors import Detector
from pippin.runtime import LoadedModel, features, from_model
from pippin.runtime.model import entry_of
from pippin.runtime.noise import fixed_noise
from pippin.runtime.plan import Ops
from pippin.verification.agreement import HALF_TOLERANCE, Agreement, LanguageAgreement
from pippin.verification.calls import CallMaker, Sizes, example_call, sample_calls
from pippin.verification.metrics import COLLAPSED_ERROR, COLLAPSED_KL, has_collapsed
from pippin.verification.native import also_natively, unobserved, verify_natively, why_not_native
from pippin.verification.recording import RECORDING, Recording, is_recording, record
from pippin.verification.reference import CallVerifier
from pippin.verification.runs import all_runs, given_runs
from pippin.verification.texts import MOST_KL, TextVerifier
from pippin.verification.verifier import Verifier

_ADVICE = "If this is the right source, convert it again, with any inputs of your own as samples."


@isolated()
@fixed_noise()
def verify(
    path: PathLike,
    model: Any,
    args: Any = (),
    kwargs: dict[str, Any] | None = None,
    *,
    inputs: Mapping[str, Any] | None = None,
    samples: Any = None,
    tolerance: float | None = None,
    detector: Detector | None = None,
    adapters: Mapping[str, Any] | None = None,
    save: PathLike | None = None,
    report: PathLike | None = None,
    compute_units: Sequence[ComputeUnits] | None = None,
    ops: Ops | None = None,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
) -> Agreement:
    """Runs a package beside its source, and raises `Mismatch` if they differ.

    On a Mac it also runs on Core ML, under the compute units that it recommends.

    Args:
        model: The source, as `convert` takes it; or a recording, which `save` wrote. On a Mac, a
            recording is run on Core ML alone, under every choice of compute units.
        args, kwargs: The call to try. By default, all that `convert` tries for the source.
        inputs: The call to try, as `predict` takes it.
        samples: More calls, or texts, as `convert` takes them.
        tolerance: The relative error allowed, or for a language model the mean KL. By default as
            in `convert`; with compressed weights 0.5 or 1.5, so that only a collapse fails.
        detector: For a detector of your own, the one that it was converted with.
        adapters: The sources of the package's adapters, by name, as `convert` takes them.
        save: A file in which to record what was tried, with the source's answers.
        report: An HTML file in which to chart each layer. A mismatch writes it too.
        compute_units: On a Mac, those to report on beside the recommended ones.
        ops: The custom ops of a partitioned package, as `load` takes them.
    """
    parts = read_with_origins(path := hub.local(path))
    by_path = dict(zip(layout.packages_at(path), parts, strict=True))
    options = Options(
        samples=samples,
        adapters=adapters,
        tolerance=tolerance,
        detector=detector,
        trust_remote_code=trust_remote_code,
        allow_pickle=allow_pickle,
    )
    units: Any = [compute_units] if isinstance(compute_units, str) else compute_units
    for each in units or ():
        require_choice("compute_units", each, get_args(ComputeUnits))
    sources = [layout.locate(path), *local_paths(model)]
    with reporting(report, sources[0], sources, Steps()) as evidence:
        evidence.read = lambda: parts
        if (file := next(map(layout.expand, local_paths(model)), None)) and is_recording(file):
            if _is_own_call(args, kwargs, inputs) or samples is not None or save:
                raise PippinError(
                    f"{file} has its own inputs. To try or save others, give the source."
                )
            units = units or get_args(ComputeUnits)
            agreement = _replay(Recording(file), by_path, tolerance, units, ops)
        else:
            with staged(save, sources, RECORDING) if save else nullcontext() as file:
                verifier = _verifier(path, parts, model, args, kwargs, inputs, options, ops)
                evidence.verifier = verifier
                agreement = verifier.verify(parts, _ADVICE)
                _judge_texts(verifier, parts, agreement, tolerance)
                agreement.skipped += _untried(parts[0], adapters or {})
                if file:
                    record(verifier, file, tolerance, agreement.skipped)
            also_natively(agreement, verifier, by_path, other_units=units or ())
        evidence.agreement = agreement
    return agreement


def _judge_texts(
    verifier: Verifier, parts: Sequence[Model], agreement: Agreement, tolerance: float | None
) -> None:
    """Adds a language model's perplexity. With no limit given, its top token must mostly stay."""
    if isinstance(verifier, TextVerifier) and isinstance(agreement, LanguageAgreement):
        verifier.add_perplexity(from_models(parts), agreement)
        if tolerance is None and has_collapsed(agreement.mean_kl, agreement.same_choice):
            raise Mismatch(f"The package has collapsed, and needs more bits: {agreement}")


def _untried(model: Model, adapters: Mapping[str, Any]) -> list[str]:
    names = [name for name in adapter_names(model) if name not in adapters]
    return [f"the adapters {', '.join(names)} (give them as adapters=)"] if names else []


def _replay(
    recording: Recording,
    by_path: Mapping[Path, Model],
    tolerance: float | None,
    units: Sequence[ComputeUnits],
    ops: Ops | None,
) -> Agreement:
    parts = list(by_path.values())
    verifier = recording.verifier(parts, tolerance or recording.tolerance or _limit(parts), ops)
    advice = "Check that the recording was saved for this package."
    if not (reason := why_not_native(parts)):
        advice += " With PIPPIN_BACKEND=portable, it is checked on the portable runtime."
        return verify_natively(verifier, by_path, advice, other_units=units)
    agreement = unobserved(verifier, parts, None)
    if not agreement.matches:
        raise Mismatch(
            f"On the portable runtime, the package does not match the recording: {agreement.worst}."
            f" {advice}"
        )
    agreement.skipped.insert(0, f"Core ML itself, but the portable runtime ({reason})")
    return agreement


def _limit(parts: Sequence[Model]) -> float:
    is_compressed = any(part.is_compressed for part in parts)
    if LanguageModel.read(parts[0]):
        return COLLAPSED_KL if is_compressed else MOST_KL
    return COLLAPSED_ERROR if is_compressed else HALF_TOLERANCE


def _is_own_call(args: Any, kwargs: Any, inputs: Any) -> bool:
    return bool(inputs is not None or kwargs or not isinstance(args, tuple | list) or args)


@quietly()
def _verifier(
    path: PathLike,
    parts: Sequence[Model],
    model: Any,
    args: Any,
    kwargs: dict[str, Any] | None,
    inputs: Mapping[str, Any] | None,
    options: Options,
    ops: Ops | None,
) -> Verifier:
    samples, limit = options.samples, options.tolerance or _limit(parts)
    if is_language_package := LanguageModel.read(parts[0]) is not None:
        from pippin.sources.tokenizer import is_the_checkpoints

        options = replace(options, text_only=Media.read(parts[0]) is None)
        if not is_the_checkpoints(parts[0].attachments):
            options = replace(options, tokenizer=False)
    if WhisperCpp.read(parts[0]):
        options = replace(options, layout="whisper.cpp")
    if stage := final_suppression(parts[0]):
        options = replace(options, detector=_detector(parts[0], stage, options.detector))
    if not _is_own_call(args, kwargs, None) and _has_no_sizes(model, parts[0]):
        options = replace(options, shapes=_default_shapes(parts[0]))
    source, options = open_source(model, args, kwargs, options)
    own_files = options.attachments if isinstance(source, dict) else source.attachments()
    if own_files:
        from pippin.sources.tokenizer import require_same_tokenizer

        require_same_tokenizer(parts[0].attachments, own_files)
    if is_language_package and (isinstance(source, dict) or inputs):
        raise PippinError(f"{path} is a language model. Give its source alone, with no inputs.")
    if not isinstance(source, dict):
        from pippin.conversion.adapters import adapted_sources
        from pippin.conversion.language_models import text_verifier
        from pippin.sources.generation import require_same_generation
        from pippin.sources.tokenizer import require_same_tokenizer

        require_same_generation(parts[0], source.generation_settings, source.stop_tokens)
        for name in options.adapters if isinstance(options.adapters, Mapping) else ():
            with_adapter(parts[0], name)
        adapted = adapted_sources(source, options)
        for name, each in adapted.items():
            require_same_tokenizer(with_adapter(parts[0], name).attachments, each.attachments())
        return text_verifier(source, parts, limit, samples, adapted)

    package = from_model(parts[0], ops=ops)
    _require_same_labels(package, options)
    if len(source) == 1 and "main" in source:
        source = {entry_of(package.package.default_function): source["main"]}
    stored = (Signatures.read(package.package) or Signatures(functions={})).functions
    is_own_call = _is_own_call(args, kwargs, inputs)
    captures = {} if is_own_call and source.keys() <= stored.keys() else capture_entries(source)
    examples = []
    for name, entry in source.items():
        signature = stored.get(name) or _paired(captures[name], package.entry(name))
        if name in captures:
            _adopt_names(captures[name], signature)
        _require_same_scaling(signature, options)
        examples.append(example_call(name, entry.runnable(), signature, entry.example()))
    # Opening the source has made recordings into calls.
    given = sample_calls(None if samples is None else options.samples, package, examples)
    has_state = any(each.interface.states for each in package.package.functions.values())
    if is_own_call:
        own = examples if inputs is None else sample_calls([dict(inputs)], package, examples)
        own = [replace(call, title="the given inputs", label="the given inputs") for call in own]
        runs = given_runs([*own, *given], has_state)
    else:
        makers = [CallMaker(call, captures[call.entry]) for call in examples]
        sizes = {each: list(_taken_sizes(each, package)) or [each.usual_sizes] for each in makers}
        usable = [maker.example for maker in makers if maker.usual_sizes in sizes[maker]]
        runs = all_runs(sizes, usable, given, has_state)
    verifier = CallVerifier(runs, lambda _, **how: from_model(parts[0], ops=ops, **how), limit)
    verifier.require_answers(package.package)
    return verifier


def _paired(capture: Capture, package: LoadedModel) -> Signature:
    """Gives the source's arguments and results the names of the features in the same places."""
    signature, interface = capture.signature, package.interface
    arguments = [leaf for tree in signature.arguments.values() for leaf in leaves(tree)]
    for kind, found, declared in (
        ("inputs", arguments, interface.inputs),
        ("outputs", list(leaves(signature.result)), interface.outputs),
    ):
        if len(found) != len(declared):
            raise PippinError(
                f"The package has {len(declared)} {kind}, and the source has {len(found)}."
            )
        for leaf, feature in zip(found, declared, strict=True):
            leaf.feature = feature.name
    return signature


def _adopt_names(capture: Capture, signature: Signature) -> None:
    names = [leaf.feature for tree in signature.arguments.values() for leaf in leaves(tree)]
    if len(names) != len(capture.inputs):
        raise PippinError(
            f"The package has {len(names)} inputs, and the source has {len(capture.inputs)}."
        )
    capture.inputs = dict(zip(names, capture.inputs.values(), strict=True))


def _detector(model: Model, stage: Suppression, given: Detector | None) -> Detector:
    """With the package's labels, less those that only pad."""
    if not Signatures.read(model):
        raise PippinError("Only a detector's pipeline that Pippin wrote can be verified.")
    count = model.user_metadata.get("classes", "").count(",") + 1
    return (given or Detector()).over(Detector(stage.labels[:count]))


def _has_no_sizes(source: Any, model: Model) -> bool:
    """Whether the source leaves its sizes to whoever converts it."""
    suffixes = {path.suffix for path in local_paths(source) if path.expanduser().is_file()}
    if ".pt2" in suffixes or isinstance(source, ExportedProgram | Mapping):
        return False
    inputs = model.functions[model.default_function].interface.inputs
    return bool(suffixes) or any(each.kind == "image" for each in inputs)


def _default_shapes(model: Model) -> list[str] | None:
    """As `shapes` takes them, if the package has one entry point, which takes plain tensors."""
    stored = Signatures.read(model)
    if not stored or len(stored.functions) > 1:
        return None
    (signature,) = stored.functions.values()
    sizes = {x.name: x.shape for x in model.functions[model.default_function].interface.inputs}
    shapes = []
    for name, leaf in signature.arguments.items():
        if not isinstance(leaf, Leaf) or not leaf.rank or leaf.feature not in sizes:
            return None
        # The name of one of `*args` is not the model's own.
        prefix = "" if name.rpartition("_")[2].isdigit() else f"{name}="
        shapes.append(
            f"{prefix}{','.join(map(str, sizes[leaf.feature][-leaf.rank :]))}:{leaf.dtype}"
        )
    return shapes


def _taken_sizes(maker: CallMaker, package: LoadedModel) -> Iterator[Sizes]:
    """Of the source's corners and the package's listed shapes, those that the package takes."""
    functions = package.entry(maker.example.entry).functions
    taken = [package.package.functions[name].interface.inputs for name in functions]
    listed = [
        maker.sizes_of({x.name: x.enumerated[row] if x.enumerated else x.shape for x in inputs})
        for inputs in taken
        for row in range(max((len(x.enumerated or [()]) for x in inputs), default=0))
    ]
    images = {each.name for inputs in taken for each in inputs if each.kind == "image"}
    tried = [*maker.corners(), *listed]
    for at, sizes in enumerate(tried):
        shapes = {
            name: (1, 1, *shape)[-4:] if name in images else shape or (1,)
            for name, shape in maker.shapes(sizes).items()
        }
        if sizes not in tried[:at] and any(not features.misfit(shapes, each) for each in taken):
            yield sizes


def _require_same_labels(package: LoadedModel, options: Options) -> None:
    carried = TokenLabels.read(package.package)
    if carried and any(isinstance(x, TokenLabels) and x != carried for x in options.sections):
        raise Mismatch(
            f"The package's labels, {carried.labels}, are not the source's. Convert it again; a"
            " package with labels of your own is verified as it is made."
        )
    if options.labels is None:
        return
    wanted = class_names(options.labels).array().tolist()
    for function in package.package.functions.values():
        for found in (
            op.literal("classes") for op in function.block.walk() if op.type == "classify"
        ):
            pairs = enumerate(zip(found, wanted, strict=False))
            if wrong := [(at, *pair) for at, pair in pairs if pair[0] != pair[1]]:
                raise Mismatch(
                    "Class {} is {!r} in the package, and {!r} in the source. Convert it again;"
                    " a package with labels of your own is verified as it is made.".format(
                        *wrong[0]
                    )
                )


def _require_same_scaling(signature: Signature, options: Options) -> None:
    for leaf in (leaf for tree in signature.arguments.values() for leaf in leaves(tree)):
        # The source has at most one, which the package may have renamed.
        if leaf.pixels and (image := next(iter((options.images or {}).values()), None)):
            wanted = [each.ravel() for each in image.scale_and_bias()]
            if not np.allclose([leaf.pixels.scale, leaf.pixels.bias], wanted, 1e-3, 1e-6):
                raise Mismatch(
                    f"The package scales the pixels of {leaf.feature} by {leaf.pixels.scale} and"
                    f" adds {leaf.pixels.bias}, unlike the source's image processor. Convert it"
                    " again."
                )
