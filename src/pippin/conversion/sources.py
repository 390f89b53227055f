"""Tells apart the things that can be converted."""

import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import fx, nn
from torch.export import ExportedProgram

from pippin.capture.entries import Entry
from pippin.conversion.detector import as_detector
from pippin.conversion.draft import Draft
from pippin.conversion.each_size import draft_at_any_sizes
from pippin.conversion.examples import with_shapes
from pippin.conversion.fallback import fallback_draft
from pippin.conversion.options import Options
from pippin.conversion.ultralytics import ultralytics_entry
from pippin.errors import PippinError
from pippin.package.names import legal
from pippin.quiet import quietly
from pippin.runtime.model import VARIANT_MARK
from pippin.sources.exported_file import load_exported
from pippin.sources.pickled_file import is_pickled, load_pickled
from pippin.sources.python_file import build_from, python_source
from pippin.sources.torchscript import is_torchscript, load_torchscript
from pippin.sources.ultralytics import is_ultralytics, network_of

if TYPE_CHECKING:
    from pippin.recipes.source import Source


def local_paths(source: Any) -> list[Path]:
    """The files that a source was read from, which its own output must not replace."""
    if not isinstance(source, str | os.PathLike):
        return []
    return [(python_source(os.fspath(source)) or [Path(source)])[0]]


def draft_for(source: Any, args: Any, kwargs: Any, options: Options) -> tuple[Draft, Options]:
    """The draft, and the options with those that the source implies."""
    # What libraries say while they load and trace is not about the user's model.
    with quietly():
        if _is_mil_program(source) and not options.for_executorch:
            from pippin.conversion.hand_built import hand_built_draft

            return hand_built_draft(source, options), options
        opened, options = open_source(source, args, kwargs, options)
        if options.layout == "whisperkit" and not isinstance(opened, dict):
            from pippin.conversion.whisperkit import whisperkit_draft

            return whisperkit_draft(opened, options), options
        if options.for_executorch:
            from pippin.conversion.pte import pte_draft

            return pte_draft(opened, options), options
        if isinstance(opened, dict):
            make = fallback_draft if options.fallback else draft_at_any_sizes
            return make(opened, options), options
        from pippin.conversion.language_models import language_draft

        return language_draft(opened, options), options


def open_source(
    source: Any, args: Any, kwargs: Any, options: Options
) -> "tuple[dict[str, Entry] | Source, Options]":
    """A language model or the entry points of a package, and the options that it implies."""
    # One tensor, or one dict, is one argument.
    args = tuple(args) if isinstance(args, tuple | list) else () if args is None else (args,)
    if isinstance(source, str | os.PathLike) and (named := python_source(os.fspath(source))):
        built = _built(*named)
        source, (own_args, own_kwargs) = built.model, built.example()
        if not (args or kwargs):
            args, kwargs = own_args, own_kwargs
            options = replace(
                options, dynamic_shapes=options.dynamic_shapes or built.dynamic_shapes
            )
    if options.adapters and getattr(source, "peft_config", None):
        raise PippinError(
            "This model holds an adapter already, as peft changes a model in place. With adapters=,"
            " give the base model's Hub id or folder, or load it again."
        )
    opened, options = _opened(network_of(source), args, kwargs, options)
    if options.layout in ("whisperkit", "whisper.cpp"):
        from pippin.conversion.pretrained.whisper_cpp import whisper_cpp_encoder

        if isinstance(opened, dict) or options.for_executorch or not opened.is_whisper:
            raise PippinError(
                f"The {options.layout} layout is for Whisper, given whole and with no example, and"
                " writes no .pte file. Convert a checkpoint such as openai/whisper-tiny."
            )
        if options.layout == "whisper.cpp":
            return whisper_cpp_encoder(opened, options)
    if not isinstance(opened, dict):
        return opened, options
    options.forbid(
        ["adapters"],
        "only a model that writes text keeps several. Convert each adapter as the source, merged",
    )
    if len(opened) > 1:
        options.forbid(("shapes", "detector"), "that is for a model with one entry point")
        return opened, options
    ((name, entry),) = opened.items()
    if options.detector:
        entry, options = as_detector(entry, options)
    elif is_ultralytics(entry.model) and not any(entry.example()):
        entry, options = ultralytics_entry(entry, options)
    else:
        entry, options = with_shapes(entry, options)
    return {name: entry}, options


def _built(path: Path, name: str) -> Entry:
    """A Python file gives a source, alone or with its example. The model is ours to change."""
    built = build_from(path, name)
    if isinstance(built, tuple) and 1 <= len(built) <= 3:
        built = Entry(*built)
    entry = built if isinstance(built, Entry) else Entry(built)
    if entry.model is None:
        raise PippinError(f"{path}:{name} returns nothing. Return the model, or (model, example).")
    if isinstance(entry.model, nn.Module) and not isinstance(entry.model, fx.GraphModule):
        entry.model.eval()
    return entry


def _opened(
    source: Any, args: Any, kwargs: Any, options: Options
) -> "tuple[dict[str, Entry] | Source, Options]":
    has_example = bool(args or kwargs)
    if isinstance(source, Mapping):
        if has_example or options.dynamic_shapes:
            raise PippinError("With several entry points, each pippin.Entry takes its own example.")
        return _named_entries(source), options
    # transformers takes seconds to import, which ordinary modules do not wait for.
    takes_defaults = hasattr(source, "save_pretrained") and (options.detector or not has_example)
    if _names_a_checkpoint(source) or takes_defaults:
        from pippin.conversion.pretrained import open_pretrained

        return open_pretrained(source, args, kwargs, options)
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        load = load_pickled if is_pickled(path) else load_exported
        source = (load_torchscript if is_torchscript(path) else load)(path, options.allow_pickle)
        source = network_of(source)
    return {"main": Entry(source, args, kwargs, options.dynamic_shapes)}, options


def _is_mil_program(source: Any) -> bool:
    """Whoever built one has imported coremltools, which others then need not wait for."""
    mil = sys.modules.get("coremltools.converters.mil.mil")
    return isinstance(source, getattr(mil, "Program", ()))


def _names_a_checkpoint(source: Any) -> bool:
    if not isinstance(source, str | os.PathLike):
        return False
    path = Path(source).expanduser()
    return not path.is_file() and path.suffix not in (".pt2", ".pt", ".pth")


def _named_entries(source: Mapping[Any, Any]) -> dict[str, Entry]:
    entries = {
        name: Entry(entry) if isinstance(entry, ExportedProgram) else entry
        for name, entry in source.items()
    }
    if not entries or not all(isinstance(entry, Entry) for entry in entries.values()):
        raise PippinError(
            "A dict must map names to entry points, as in"
            ' {"encode": pippin.Entry(model.encode, (x,))}. For a state dict, pass its module.'
        )
    for name in entries:
        if not isinstance(name, str) or legal(name) != name or VARIANT_MARK in name:
            raise PippinError(
                f"{name!r} cannot name an entry point. Use letters, digits and single underscores."
            )
    return entries
