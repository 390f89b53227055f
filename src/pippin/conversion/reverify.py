"""Verifies a package that was saved earlier, whoever converted it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from pippin.capture import nesting
from pippin.capture.entries import Entry, capture_entries
from pippin.conversion.job import Verification
from pippin.conversion.options import Options
from pippin.conversion.saving import read_with_origins
from pippin.conversion.sources import open_source
from pippin.errors import PippinError
from pippin.generation import from_models
from pippin.isolation import isolated
from pippin.package.interface import Interface
from pippin.package.language_model import LanguageModel
from pippin.package.layout import PathLike
from pippin.package.signature import Signature, Signatures, leaves
from pippin.quiet import quietly
from pippin.runtime import LoadedModel, calling, features, from_model
from pippin.runtime.model import entry_of
from pippin.runtime.plan import Ops
from pippin.verification.agreement import HALF_TOLERANCE
from pippin.verification.calls import Example, given_call
from pippin.verification.reference import Call, Reference
from pippin.verification.samples import varied

_COMPRESSED_TOLERANCE = 0.5


@isolated()
def verify(
    path: PathLike,
    model: Any,
    args: Any = (),
    kwargs: dict[str, Any] | None = None,
    *,
    inputs: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
    ops: Ops | None = None,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
) -> Verification:
    """Runs a package beside its source, and raises `Mismatch` if they differ.

    Args:
        model: The source, as `convert` takes it.
        args, kwargs: The call to try. By default, the source's own example and one like it.
        inputs: The call to try, as `predict` takes it.
        tolerance: The relative error allowed in each output. By default 0.01; with compressed
            weights, 0.5, so that their loss is measured. Language models have their own.
        ops: The custom ops of a partitioned package, as `load` takes them.
    """
    parts = read_with_origins(path)
    options = Options(trust_remote_code=trust_remote_code, allow_pickle=allow_pickle)
    if LanguageModel.read(parts[0]):
        from pippin.sources.tokenizer import is_the_checkpoints

        options = (
            options
            if is_the_checkpoints(parts[0].attachments)
            else replace(options, tokenizer=False)
        )
    with quietly():
        source, options = open_source(model, args, kwargs, options)
        own_files = options.attachments if isinstance(source, dict) else source.attachments()
    if own_files:
        from pippin.sources.tokenizer import require_same_tokenizer

        require_same_tokenizer(parts[0].attachments, own_files)
    is_language_package = LanguageModel.read(parts[0]) is not None
    if is_language_package and (isinstance(source, dict) or inputs):
        raise PippinError(f"{path} is a language model. Give its source alone, with no inputs.")
    if not isinstance(source, dict):
        from pippin import language

        return language.verify(source, from_models(parts))

    package = from_model(parts[0], ops=ops)
    if len(source) == 1 and "main" in source:
        source = {entry_of(package.package.default_function): source["main"]}
    is_own_call = inputs is not None or kwargs or not isinstance(args, tuple | list) or args
    calls = []
    for name, entry in source.items():
        signature = _signature(package, name, entry)
        example = (
            entry.example()
            if inputs is None
            else _as_call(entry, signature, package.entry(name), inputs)
        )
        call = given_call(
            name,
            entry.runnable(),
            signature,
            example,
            "the given inputs" if is_own_call else "the example",
        )
        calls += [call] if is_own_call else [call, _like(call, example)]
    reference = Reference(calls)
    if tolerance is None:
        tolerance = _COMPRESSED_TOLERANCE if parts[0].is_compressed else HALF_TOLERANCE
    agreement = reference.judge(package, tolerance)
    if not agreement.matches:
        advice = "If this is the right source, convert again with these inputs as the example."
        raise reference.mismatch(package, agreement, advice)
    return agreement


def _signature(package: LoadedModel, name: str, entry: Entry) -> Signature:
    """The stored one. Without it, features are paired with the source's by position."""
    interface: Interface = package.entry(name).interface
    if (stored := Signatures.read(package.package)) and name in stored.functions:
        return stored.functions[name]
    signature = capture_entries({name: entry})[name].signature
    arguments = [leaf for tree in signature.arguments.values() for leaf in leaves(tree)]
    results = list(leaves(signature.result))
    for kind, found, declared in (
        ("inputs", arguments, interface.inputs),
        ("outputs", results, interface.outputs),
    ):
        if len(found) != len(declared):
            raise PippinError(
                f"The package has {len(declared)} {kind}, and the source has {len(found)}."
            )
        for leaf, feature in zip(found, declared, strict=True):
            leaf.feature = feature.name
    return signature


def _as_call(
    entry: Entry, signature: Signature, package: LoadedModel, inputs: Mapping[str, Any]
) -> Example:
    checked = features.to_tensors(inputs, package.interface.inputs)
    # PyTorch gets the numbers as they were given, not as the package rounds them.
    tensors = checked | {
        name: features.numbers(value) for name, value in inputs.items() if hasattr(value, "shape")
    }
    arguments = {
        name: calling.unflatten(tree, tensors) for name, tree in signature.arguments.items()
    }
    positional = list(arguments)[: len(entry.example()[0])]
    return tuple(arguments.pop(name) for name in positional), arguments


def _like(call: Call, example: Example) -> Call:
    items = nesting.leaves(example)
    tensors = {str(at): item for at, item in enumerate(items) if isinstance(item, Tensor)}
    others = varied(tensors, {name: tensor.shape for name, tensor in tensors.items()}, seed=1)
    other = nesting.with_leaves(
        example, (others.get(str(at), item) for at, item in enumerate(items))
    )
    return replace(
        given_call(call.entry, call.module, call.signature, other, "a sample"), is_required=False
    )
